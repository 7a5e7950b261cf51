"""The ``anyquant`` command."""

import atexit
import gc
import warnings
from typing import Any


def main() -> None:
    # Imports make a great many objects and no garbage, so the collector need not look often.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    from anyquant.cli.commands import app
    from anyquant.cli.terminal import announce_compiling, complain

    def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        complain("warning", str(message))

    warnings.showwarning = show_warning
    announce_compiling()
    app(prog_name="anyquant")
