"""The bundled plugins. They use only the public names that anyone else has."""

import anyquant  # noqa: F401  (It makes the plugins' earlier paths importable.)
