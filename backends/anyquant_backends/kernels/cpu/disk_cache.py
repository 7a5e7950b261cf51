"""The disk cache of compiled kernels. A missing or damaged entry is simply compiled again."""

import glob
import hashlib
import pickle
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache, _cache_log
from numba.core.runtime import rtsys

from anyquant import AnyquantWarning

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_first_warning = threading.Lock()  # The first warning takes this lock and never releases it.


def cache_for(function: Callable[..., Any]) -> Any:
    """Return the object that replaces Numba's own cache in the function's dispatcher."""
    try:
        return _KernelCache(function)
    except (RuntimeError, OSError):
        _warn_uncached("no folder for them can be written")
        return NullCache()


class _KernelCache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Skip Numba's import of all its built-in functions, which only compiling needs."""
        rtsys.initialize(context)
        return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except OSError as error:
            _warn_uncached(f"{self.cache_path}: {error.strerror or error}")


class _CheckedFiles(IndexDataCacheFile):  # type: ignore[misc]
    """Keeps each signature's code in a file of its own, which starts with a checksum.

    Numba would run damaged machine code. It also numbers its files through a shared index, so two
    processes that save at once can end up with each other's code.
    """

    def __init__(self, folder: str, stem: str, stamp: Any) -> None:
        super().__init__(folder, stem, stamp)
        self._folder, self._stem = Path(folder), stem

    def load(self, key: Any) -> Any:
        path = self._path(key)
        try:
            content = path.read_bytes()
        except OSError:
            return None
        checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if checksum != self._checksum(payload):
            return None
        try:
            saved_key, data = pickle.loads(payload)
        except (ImportError, AttributeError):  # The signature names a class that has moved.
            return None
        if saved_key != key:
            return None
        _cache_log("[cache] data loaded from %r", str(path))
        return data

    def save(self, key: Any, data: Any) -> None:
        path, payload = str(self._path(key)), self._dump((key, data))
        with self._open_for_write(path) as file:  # This writes a temporary file and renames it.
            file.write(self._checksum(payload) + payload)
        _cache_log("[cache] data saved to %r", path)

    def flush(self) -> None:
        for path in self._folder.glob(f"{glob.escape(self._stem)}.*.nbc"):
            path.unlink(missing_ok=True)

    def _path(self, key: Any) -> Path:
        digest = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        return self._folder / f"{self._stem}.{digest}.nbc"

    def _checksum(self, payload: bytes) -> bytes:
        """Hash the payload with the versions of Numba and the source, so a stale file fails too."""
        origin = repr((numba.__version__, self._source_stamp)).encode()
        return hashlib.sha256(origin + payload).digest()


def _warn_uncached(reason: str) -> None:
    if _first_warning.acquire(blocking=False):
        warnings.warn(
            f"compiled kernels cannot be saved ({reason}), so every process compiles them again; "
            "set NUMBA_CACHE_DIR to a writable folder with free space",
            AnyquantWarning,
            stacklevel=2,
        )
