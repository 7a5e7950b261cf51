"""The bundled plugins. They use only the public names that anyone else has."""
