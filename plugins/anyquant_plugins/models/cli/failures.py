"""Reports a command's failure as one line that names the cause."""

import errno
import textwrap
from typing import Any

import typer
from typer.core import TyperGroup

from anyquant.errors import AnyquantError, is_out_of_memory
from anyquant_plugins.models.cli.terminal import complain

_INTERRUPTED = 130  # Shells give this status to a process that SIGINT has ended.
_EXPECTED = (AnyquantError, EOFError, OSError)
_MEMORY_REMEDY = {
    "quantize": "lower --samples or --seq-len if you calibrate, else --threads or --workers",
    "evaluate": "lower --seq-len or --samples",
}


class ReportingGroup(TyperGroup):
    """Catches failures before Typer does, which would print only "Aborted!" for an EOFError."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            complain("error", "the command was interrupted")
            raise typer.Exit(_INTERRUPTED) from None
        except Exception as error:
            if not (isinstance(error, _EXPECTED) or is_out_of_memory(error)):
                raise
            if isinstance(error, OSError) and error.errno == errno.EPIPE:
                raise  # Typer exits quietly on a broken pipe.
            complain("error", _describe(error, ctx.invoked_subcommand))
            raise typer.Exit(1) from error


def _describe(error: Exception, command: str) -> str:
    if isinstance(error, AnyquantError):
        return str(error)
    if is_out_of_memory(error):
        # Torch goes on for several lines, with advice on its allocator.
        detail = textwrap.shorten(str(error), 200, placeholder=" ...")
        cause = "there is not enough memory" + (f" ({detail})" if detail else "")
        return f"{cause}; {_MEMORY_REMEDY[command]}" if command in _MEMORY_REMEDY else cause
    if isinstance(error, EOFError):
        cause = "a file or stream ended too early"
    else:
        cause = "the operating system reported a failure"
    return f"{cause}: {error}" if str(error) else cause
