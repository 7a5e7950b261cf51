"""Every error anyquant raises: each is an AnyquantError and the fitting built-in."""

import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# NumPy and CuPy raise a MemoryError. Other libraries say it only in the words of another error.
_NO_MEMORY = re.compile(
    r"out of memory|not enough memory|(can't|cannot|failed to) allocate memory"
    r"|bad[_ ]alloc|alloc[_ ]failed",
    re.IGNORECASE,
)


class AnyquantError(Exception):
    """Base class of all anyquant errors."""


class AnyquantWarning(UserWarning):
    """Something works, but not the way the user would assume."""


class SchemeError(AnyquantError, ValueError):
    """A format or scheme is unknown or contradicts itself."""


class OptionError(AnyquantError, ValueError):
    """An argument has a value that cannot be honoured."""


class ShapeError(AnyquantError, ValueError):
    """An array's shape does not fit the scheme, the params or another array."""


class DTypeError(AnyquantError, TypeError):
    """An argument is not an array, or has a dtype that the call cannot use."""


class NonFiniteError(AnyquantError, ValueError):
    """The data holds ``count`` NaNs or infinities, the first at ``index``."""

    def __init__(self, message: str, count: int = 0, index: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.count = count
        self.index = index


class ScaleError(AnyquantError, ValueError):
    """A scale, zero point or offset cannot be held by its stored format."""


class CalibrationError(AnyquantError, ValueError, RuntimeError):
    """A call comes in the wrong phase, or statistics are missing or do not belong together."""


class BackendError(AnyquantError, ValueError):
    """A backend or device is unknown or unavailable."""


class PluginError(AnyquantError, RuntimeError):
    """A plugin is broken or breaks its contract."""


class ConformanceError(AnyquantError, AssertionError):
    """A check of ``anyquant.testing`` found that ``rule`` is broken."""

    def __init__(self, message: str, rule: str = "") -> None:
        super().__init__(message)
        self.rule = rule


class FileFormatError(AnyquantError, ValueError):
    """A file is truncated, foreign or inconsistent."""


class FileAccessError(AnyquantError, OSError):
    """The operating system or the network refused a read or a write."""


class SourceNotFoundError(FileAccessError, FileNotFoundError):
    """A file, a folder or a remote model does not exist."""


class OutputExistsError(FileAccessError, FileExistsError):
    """Writing would replace something of the user's."""


class CheckpointError(AnyquantError, ValueError):
    """A checkpoint cannot be converted as asked."""


class MissingDataError(CalibrationError, OptionError):
    """An option needs calibration data, and none was given."""


class SelectionError(CheckpointError, OptionError):
    """A layer that was asked for cannot be quantized, or no layer can."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether another library's error is a lack of memory, which must keep its own type."""
    return isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)) is not None


def warn_of(notices: Iterable[str]) -> None:
    """A public function calls this, so that each warning points at that function's caller."""
    for notice in dict.fromkeys(notices):
        warnings.warn(notice, AnyquantWarning, stacklevel=3)


def some_of(names: Iterable[str], shown: int = 1) -> str:
    """For a message: the first ``shown`` names, and how many more there are."""
    names = list(names)
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if names[shown:] else "")


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Start the message of any AnyquantError raised inside with ``subject``."""
    try:
        yield
    except AnyquantError as error:
        error.args = (f"{subject}: {error}",)
        raise


@contextmanager
def file_access(action: str, path: object) -> Iterator[None]:
    """Turn an OSError raised inside into an error that names the path."""
    try:
        yield
    except AnyquantError:
        raise
    except OSError as error:
        missing = isinstance(error, FileNotFoundError) and action == "read"
        kind = SourceNotFoundError if missing else FileAccessError
        raise kind(f"cannot {action} {path}: {error.strerror or error}") from error
