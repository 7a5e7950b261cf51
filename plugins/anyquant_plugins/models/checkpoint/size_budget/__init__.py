"""Chooses each tensor's scheme so that the whole output has at most a given size."""
