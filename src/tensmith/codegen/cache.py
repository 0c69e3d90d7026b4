"""Keeps compiled objects on disk, keyed by the exact text that they were compiled from."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import llvmlite
import platformdirs

from tensmith.core.errors import TensmithError
from tensmith.core.files import atomic_write

# Raise this when the same text should give another object, as when LLVM's options change.
_REVISION = 1
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    return Path(os.environ.get("TENSMITH_CACHE_DIR") or platformdirs.user_cache_dir("tensmith"))


def cached_object(text: str, emit: Callable[[], bytes]) -> bytes:
    """A damaged entry is compiled again, and a folder that cannot be written is done without."""
    key = hashlib.sha256(f"{_REVISION} {llvmlite.__version__}\n{text}".encode()).hexdigest()
    path = cache_folder() / "objects" / f"{key}.bin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == _digest(key, stored[_DIGEST_BYTES:]):
            return stored[_DIGEST_BYTES:]
    code = emit()
    with contextlib.suppress(OSError, TensmithError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_write(path, durable=False) as file:
            file.write(_digest(key, code) + code)
    return code


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
