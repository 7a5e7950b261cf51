"""Files of compiled code. Each starts with a checksum, so that damaged code is never run."""

import hashlib
import uuid
import warnings
from pathlib import Path

from anyquant import AnyquantWarning

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def read_checked(path: Path, origin: bytes = b"") -> bytes | None:
    """Return a file's code, or None if it is missing, damaged or written for another ``origin``."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return code if hashlib.sha256(origin + code).digest() == checksum else None


def write_checked(path: Path, code: bytes, origin: bytes = b"") -> None:
    """Write a file at once, so that processes which save at the same time do not mix their code."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_bytes(hashlib.sha256(origin + code).digest() + code)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def warn_uncached(reason: str, variable: str) -> None:
    """Warn once for each environment variable that names a cache's folder."""
    if variable not in _warned:
        _warned.add(variable)
        warnings.warn(
            f"compiled kernels cannot be saved ({reason}), so every process compiles them again; "
            f"set {variable} to a writable folder with free space",
            AnyquantWarning,
            stacklevel=2,
        )


_warned: set[str] = set()
