"""The plugin hooks, and the registry of what plugins have added through them."""
