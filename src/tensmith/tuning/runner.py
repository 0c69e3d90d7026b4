"""Where candidates are built and run. Another device needs only another `Runner`."""

import itertools
import queue
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol, Self

from tensmith.core.cores import available_cores
from tensmith.core.dtypes import Array
from tensmith.core.errors import TensmithError
from tensmith.core.records import Knobs
from tensmith.core.target import Target
from tensmith.core.worker import Worker
from tensmith.tuning import trials
from tensmith.tuning.task import Program, Task

_MAX_BUILDERS = 8


class Runner(Protocol):
    """A candidate's failure is a `TensmithError`, after which the runner still works."""

    def build(
        self, task: Task, candidates: Sequence[Knobs], target: Target
    ) -> list[Program | TensmithError]: ...

    def run(self, program: Program) -> list[Array]:
        """The arguments that one call writes."""

    def time(self, programs: Sequence[Program], turns: int) -> list[list[float]]:
        """For each program, the seconds per call in each of the turns that they take."""


class LocalRunner:
    """Builds in several processes, and runs in one while those rest. Use it in a ``with`` block.

    A build or a call that takes over `timeout` seconds is stopped.
    """

    def __init__(self, timeout: float = 10) -> None:
        self._timeout, self._numbers = timeout, itertools.count()
        self._folder = tempfile.TemporaryDirectory(prefix="tensmith-")
        # Candidates would only fill the kernel cache, and BLAS's threads would spin during timings.
        quiet = {"TENSMITH_CACHE_DIR": self._folder.name, "OPENBLAS_NUM_THREADS": "1"}
        self._builders = [Worker(quiet) for _ in range(min(available_cores(), _MAX_BUILDERS))]
        self._device, self._idle = Worker(quiet), queue.SimpleQueue[Worker]()
        for builder in self._builders:
            self._idle.put(builder)
        self._threads = ThreadPoolExecutor(len(self._builders))

    def build(
        self, task: Task, candidates: Sequence[Knobs], target: Target
    ) -> list[Program | TensmithError]:
        def build_one(knobs: Knobs, number: int) -> Program | TensmithError:
            builder, stem = self._idle.get(), Path(self._folder.name, str(number))
            try:
                return builder.call(task.build, knobs, target, stem, timeout=self._timeout)
            except TensmithError as error:
                return error
            finally:
                self._idle.put(builder)

        return list(self._threads.map(build_one, candidates, self._numbers))

    def run(self, program: Program) -> list[Array]:
        return self._device.call(trials.run, program, timeout=self._timeout)

    def time(self, programs: Sequence[Program], turns: int) -> list[list[float]]:
        limit = self._timeout * len(programs) * (turns + 1)
        return self._device.call(trials.take_turns, programs, turns, timeout=limit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in (*self._builders, self._device):
            worker.close()
        self._threads.shutdown(cancel_futures=True)
        self._folder.cleanup()
