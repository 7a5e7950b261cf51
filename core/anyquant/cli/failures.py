"""Reports a command's failure as one line that names the cause."""

import errno
from typing import Any

import typer
from typer.core import TyperGroup

from anyquant.cli.terminal import complain
from anyquant.errors import AnyquantError

_INTERRUPTED = 130  # Shells give this status to a process that SIGINT has ended.


class ReportingGroup(TyperGroup):
    """Catches failures before Typer does, which would print only "Aborted!" for an EOFError."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            complain("error", "the command was interrupted")
            raise typer.Exit(_INTERRUPTED) from None
        except (AnyquantError, EOFError, MemoryError, OSError) as error:
            if isinstance(error, OSError) and error.errno == errno.EPIPE:
                raise  # Typer exits quietly on a broken pipe.
            complain("error", _describe(error))
            raise typer.Exit(1) from error


def _describe(error: Exception) -> str:
    if isinstance(error, AnyquantError):
        return str(error)
    if isinstance(error, MemoryError):
        cause = "there is not enough memory"
    elif isinstance(error, EOFError):
        cause = "a file or stream ended too early"
    else:
        cause = "the operating system reported a failure"
    return f"{cause}: {error}" if str(error) else cause
