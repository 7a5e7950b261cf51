"""Finding and reading checkpoints, and the interfaces of the plugins that run them."""
