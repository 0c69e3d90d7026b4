"""Keeps the compiler's results on disk, each keyed by the exact text that it was made from."""

import contextlib
import functools
import hashlib
import os
from pathlib import Path

import llvmlite
import platformdirs

import tensmith
from tensmith.core.errors import TensmithError
from tensmith.core.files import atomic_write

# Raise this when the same text should give another object, as when LLVM's options change.
_REVISION = 1
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    return Path(os.environ.get("TENSMITH_CACHE_DIR") or platformdirs.user_cache_dir("tensmith"))


@functools.cache
def compiler_digest() -> str:
    """Changes with any of Tensmith's source, for results that depend on all of it."""
    package = Path(tensmith.__file__).parent
    sources = [path.read_bytes() for path in sorted(package.rglob("*.py"))]
    return hashlib.sha256(b"".join([tensmith.__version__.encode(), *sources])).hexdigest()


class CacheEntry:
    """A damaged entry is a miss, and a folder that cannot be written is done without."""

    def __init__(self, text: str, kind: str = "objects") -> None:
        self._key = hashlib.sha256(
            f"{_REVISION} {llvmlite.__version__}\n{text}".encode()
        ).hexdigest()
        self._path = cache_folder() / kind / f"{self._key}.bin"

    def read(self) -> bytes | None:
        try:
            stored = self._path.read_bytes()
        except OSError:
            return None
        code = stored[_DIGEST_BYTES:]
        return code if stored[:_DIGEST_BYTES] == self._digest(code) else None

    def write(self, code: bytes) -> None:
        with contextlib.suppress(OSError, TensmithError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_write(self._path, durable=False) as file:
                file.write(self._digest(code) + code)

    def _digest(self, code: bytes) -> bytes:
        return hashlib.sha256(self._key.encode() + code).digest()
