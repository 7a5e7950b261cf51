"""Quantizing, loading, saving and exporting checkpoints, with a subpackage for each stage."""
