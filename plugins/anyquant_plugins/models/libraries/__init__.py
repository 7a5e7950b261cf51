"""What anyquant knows about each model library: its names, its folders and how it runs a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from anyquant.errors import AnyquantError, BackendError, CheckpointError, is_out_of_memory


def require(*modules: str, remedy: str = "install anyquant's llm extra") -> None:
    """Raise unless the libraries that run a model are installed. This imports none of them."""
    if missing := [name.replace("_", "-") for name in modules if find_spec(name) is None]:
        raise BackendError(f"running this model needs {' and '.join(missing)}; {remedy}")


@contextmanager
def failing_as(problem: str) -> Iterator[None]:
    """Turn an error from a library into a short CheckpointError that starts with ``problem``.

    Libraries raise errors of any type, and some are pages long. Out-of-memory errors and
    anyquant's own errors pass through.
    """
    try:
        yield
    except AnyquantError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        reason = str(error).strip().partition("\n")[0][:300]
        raise CheckpointError(f"{problem} ({type(error).__name__}: {reason})") from error
