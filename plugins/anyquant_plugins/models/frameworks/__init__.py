"""Quantizing and training models in memory, through an adapter for each framework."""
