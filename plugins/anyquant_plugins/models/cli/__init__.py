"""The ``anyquant`` command."""

import atexit
import gc
import warnings
from typing import Any


def main() -> None:
    """Run the command line, with each warning printed as one line."""
    # Imports create many objects and no garbage, so the garbage collector can run less often.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    from anyquant_plugins.models.cli.commands import app
    from anyquant_plugins.models.cli.terminal import announce_compiling, complain

    def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        complain("warning", str(message))

    warnings.showwarning = show_warning
    announce_compiling()
    app(prog_name="anyquant")
