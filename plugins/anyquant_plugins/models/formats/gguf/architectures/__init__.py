"""The rows of the bundled families. Each module has ``FAMILIES``, by the model's type."""
