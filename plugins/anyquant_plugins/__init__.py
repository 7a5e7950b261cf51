"""The bundled plugins: precisions and methods for tensors, and the toolkit for models."""

import anyquant  # noqa: F401  (This import lets the pickles of earlier releases find their modules.)
