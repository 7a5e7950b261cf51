"""The bundled plugins. They use only anyquant's public API, as third-party plugins do."""

import anyquant  # noqa: F401  (This import keeps the plugins' released module paths working.)
