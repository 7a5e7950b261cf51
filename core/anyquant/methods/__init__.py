"""How a tensor's scales are chosen from its own values."""
