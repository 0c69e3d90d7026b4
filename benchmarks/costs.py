#!/usr/bin/env python3
"""Measure what a user pays besides inference: compiling, loading, memory, calls and sharing.

    python costs.py MODELS_DIR/resnet50

Each time is taken in a fresh process, and is the median of three.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import tensmith

SPAWN = multiprocessing.get_context("spawn")
SHARING_SECONDS = 4


def fresh(job: Callable[..., float], *args: object) -> float:
    """The median result of a job, each time in a new process."""
    with ProcessPoolExecutor(1, SPAWN, max_tasks_per_child=1) as pool:
        return statistics.median(pool.submit(job, *args).result() for _ in range(3))


def compile_seconds(model: Path | onnx.ModelProto, cache: str | None = None) -> float:
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TENSMITH_CACHE_DIR"] = cache or empty
        start = time.perf_counter()
        tensmith.compile(model)
        return time.perf_counter() - start


def load_seconds(package: Path) -> float:
    start = time.perf_counter()
    tensmith.load(package)
    return time.perf_counter() - start


def peak_bytes(package: Path) -> float:
    """Beyond the packed weights, for a process that loads a package and calls it."""
    script = (
        "import sys, numpy, tensmith; model = tensmith.load(sys.argv[1]);"
        "model(*[numpy.ones(each.shape, each.dtype) for each in model.inputs]);"
        "peak = open('/proc/self/status').read().split('VmHWM:')[1].split()[0];"
        "print(int(peak) * 1024 - sum(x.nbytes for x in model.params.values()))"
    )
    return float(subprocess.check_output([sys.executable, "-c", script, package]))


def chain(length: int) -> onnx.ModelProto:
    """Convolutions with weights of their own, activations and residual sums, in turn."""
    random, nodes, weights = np.random.default_rng(0), [], []
    for i in range(length):
        inputs = [[f"t{i}"], [f"t{i}", f"w{i}"], [f"t{i}", f"t{i - 2}"]][i % 3]
        nodes.append(helper.make_node(["Relu", "Conv", "Add"][i % 3], inputs, [f"t{i + 1}"]))
        if i % 3 == 1:
            weight = random.standard_normal((16, 16, 1, 1), "float32") / 16
            weights.append(onnx.numpy_helper.from_array(weight, f"w{i}"))
    first, last = (
        helper.make_tensor_value_info(f"t{i}", onnx.TensorProto.FLOAT, (1, 16, 4, 4))
        for i in (0, length)
    )
    graph = helper.make_graph(nodes, "chain", [first], [last], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def call_seconds() -> float:
    model, x = tensmith.compile(chain(1)), np.ones((1, 16, 4, 4), "float32")
    return min(timeit.repeat(lambda: model(x), number=10_000, repeat=5)) / 10_000


def calls_per_second(package: Path, start: float) -> float:
    model = tensmith.load(package)
    inputs = [np.ones(info.shape, info.dtype) for info in model.inputs]
    model(*inputs)
    time.sleep(max(start - time.time(), 0))
    calls = 0
    while time.time() < start + SHARING_SECONDS:
        model(*inputs)
        calls += 1
    return calls / (time.time() - start)


def throughput(package: Path, processes: int) -> float:
    start = time.time() + 3
    with ProcessPoolExecutor(processes, SPAWN) as pool:
        return sum(pool.map(calls_per_second, [package] * processes, [start] * processes))


def idle_share(package: Path) -> float:
    calls_per_second(package, time.time() - SHARING_SECONDS + 0.5)
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(1)
    return time.process_time() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    path = parser.parse_args().folder / "model.onnx"
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TENSMITH_CACHE_DIR"], package = scratch, Path(scratch, "model.tar")
        model = tensmith.compile(path)
        model.save(package)
        print(f"compile, empty cache  {fresh(compile_seconds, path):.2f} s")
        print(f"compile, warm cache   {fresh(compile_seconds, path, scratch):.2f} s")
        print(f"load                  {fresh(load_seconds, package):.2f} s")
        print(f"packed weights        {sum(x.nbytes for x in model.params.values()) / 1e6:.0f} MB")
        print(f"peak beyond them      {peak_bytes(package) / 1e6:.0f} MB")
        print(f"activation arena      {model.arena_bytes / 1e6:.1f} MB")
        print(f"one-operator call     {fresh(call_seconds) * 1e6:.1f} microseconds")
        short, long = (fresh(compile_seconds, chain(length)) for length in (500, 5000))
        print(f"5,000 and 500 nodes   {long:.2f} s / {short:.2f} s = {long / short:.1f}")
        shares = [throughput(package, 2) / throughput(package, 1) for _ in range(3)]
        print(f"two processes keep    {statistics.median(shares):.0%} of one's throughput")
        print(f"idle                  {fresh(idle_share, package):.2%} of a core")


if __name__ == "__main__":
    main()
