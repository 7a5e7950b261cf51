"""Compares each fast path of a GPU with the reference, before its first use there."""

import warnings
from collections.abc import Callable, Hashable

from anyquant import AnyquantWarning
from anyquant.errors import is_out_of_memory

# For each path that has been probed on a device: what was wrong, or None if it works.
PROBLEMS: dict[tuple[Hashable, Hashable], str | None] = {}


def passes(path: Hashable, device: Hashable, agrees: Callable[[], bool]) -> bool:
    """Return whether a path may run on a device. The first time, that is what ``agrees`` says.

    Only the first failure in a process warns, because one cause usually breaks many paths.
    """
    if (path, device) not in PROBLEMS:
        try:
            problem = None if agrees() else "it differs from the reference"
        except Exception as error:
            if is_out_of_memory(error):
                raise
            problem = f"{type(error).__name__}: {error}"
        is_first = problem is not None and not any(PROBLEMS.values())
        PROBLEMS[path, device] = problem
        if is_first:
            message = (
                f"{path} failed its check on {device} ({problem}), so the slower reference runs "
                "instead. Please report this, with the output of `anyquant list --check`."
            )
            warnings.warn(message, AnyquantWarning, stacklevel=2)
    return PROBLEMS[path, device] is None
