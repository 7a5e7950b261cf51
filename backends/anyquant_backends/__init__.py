"""The bundled backends. The core finds them through entry points, like any plugin."""

import anyquant  # noqa: F401  (This import lets the pickles of earlier releases find their modules.)
