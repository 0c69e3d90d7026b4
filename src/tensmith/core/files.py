"""Writing files so that a failure never leaves half of one."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tensmith.core.errors import TensmithError

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def atomic_write(path: PathLike, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete."""
    final = Path(os.path.realpath(path))  # a link keeps pointing at the new file
    partial = final.parent / f".tensmith-{secrets.token_hex(8)}.partial"
    try:
        if final.exists() and not final.is_file() and not final.is_dir():
            with open(final, "wb") as device:  # /dev/null or a pipe must not be replaced
                yield device
            return
        with open(partial, "xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, final)
    except OSError as error:
        raise TensmithError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
