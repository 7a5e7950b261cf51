"""The errors that anyquant raises. Each is an ``AnyquantError`` and also a built-in exception."""

import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# NumPy and CuPy raise a MemoryError. Other libraries raise a general error with one of these texts.
_NO_MEMORY = re.compile(
    r"out[_ ]of[_ ]memory|not enough memory|(can't|cannot|failed to) allocate memory"
    r"|bad[_ ]alloc|alloc[_ ]failed",
    re.IGNORECASE,
)


class AnyquantError(Exception):
    """The base class of all anyquant errors."""


class AnyquantWarning(UserWarning):
    """A call succeeded, but its result or its speed may not be what the caller expects."""


class SchemeError(AnyquantError, ValueError):
    """A format or scheme is unknown or contradicts itself."""


class OptionError(AnyquantError, ValueError):
    """An argument has a value that cannot be honoured."""


class ShapeError(AnyquantError, ValueError):
    """An array's shape does not fit the scheme, the params or another array."""


class IndexingError(AnyquantError, IndexError):
    """An index into a quantized tensor is out of range, or is not an index."""


class DTypeError(AnyquantError, TypeError):
    """An argument is not an array, or has a dtype that the call cannot use."""


class NonFiniteError(AnyquantError, ValueError):
    """The data holds ``count`` NaNs or infinities, the first at ``index``."""

    def __init__(self, message: str, count: int = 0, index: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.count = count
        self.index = index


class ScaleError(AnyquantError, ValueError):
    """A scale, zero point or offset is missing, is invalid or does not fit its stored format."""


class CalibrationError(AnyquantError, ValueError, RuntimeError):
    """A calibration step was called out of order, or statistics are missing or incompatible."""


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
    """Writing the output would overwrite an existing file or folder."""


class CheckpointError(AnyquantError, ValueError):
    """A checkpoint cannot be converted as asked."""


class MissingDataError(CalibrationError, OptionError):
    """An option needs calibration data, and none was given."""


class SelectionError(CheckpointError, OptionError):
    """A layer that was asked for cannot be quantized, or no layer can."""


def not_installed(user: str, error: ModuleNotFoundError) -> PluginError:
    """Return the error for a feature that a light installation lacks."""
    return PluginError(
        f"{user} needs {error.name}, which is not installed; install anyquant whole, with its "
        "dependencies"
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error from any library means that memory ran out.

    Code that converts other libraries' errors should re-raise such an error unchanged.
    """
    return isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)) is not None


def warn_of(notices: Iterable[str]) -> None:
    """Warn once for each distinct notice.

    Call it directly from a public function, so that the warnings point at the user's code.
    """
    for notice in dict.fromkeys(notices):
        warnings.warn(notice, AnyquantWarning, stacklevel=3)


def some_of(names: Iterable[str], shown: int = 1) -> str:
    """Join the first ``shown`` names for a message and count the rest, as in "a and 2 more"."""
    names = list(names)
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if names[shown:] else "")


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Prefix ``subject`` to the message of any ``AnyquantError`` raised in the block.

    An empty subject, which is the name of a model that is itself a layer, adds nothing.
    """
    try:
        yield
    except AnyquantError as error:
        if subject:
            error.args = (f"{subject}: {error}",)
        raise


@contextmanager
def file_access(action: str, path: object) -> Iterator[None]:
    """Turn an ``OSError`` in the block into a ``FileAccessError``: "cannot ACTION PATH: ...".

    If ``action`` is ``"read"``, a missing file raises ``SourceNotFoundError``.
    """
    try:
        yield
    except AnyquantError:
        raise
    except OSError as error:
        missing = isinstance(error, FileNotFoundError) and action == "read"
        kind = SourceNotFoundError if missing else FileAccessError
        raise kind(f"cannot {action} {path}: {error.strerror or error}") from error
