"""Methods, which choose a tensor's scales from its own values."""
