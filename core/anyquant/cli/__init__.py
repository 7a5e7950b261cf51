"""The ``anyquant`` command."""

import atexit
import gc
import os
import sys
import warnings
from typing import Any

from anyquant.errors import AnyquantError


def main() -> None:
    # Imports make a great many objects and no garbage, so the collector need not look often.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    from anyquant.cli.commands import app
    from anyquant.cli.terminal import announce_compiling, complain

    def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        complain("warning", str(message))

    warnings.showwarning = show_warning
    if not sys.stderr.isatty():  # the Hub's client redraws its bars even in a log
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    announce_compiling()
    try:
        app(prog_name="anyquant")
    except AnyquantError as error:
        complain("error", str(error))
        sys.exit(1)
