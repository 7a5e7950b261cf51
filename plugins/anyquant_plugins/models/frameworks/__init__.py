"""Quantizing and training models in memory, through an adapter that their backend supplies."""
