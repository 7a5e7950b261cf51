"""Whole checkpoints: find, plan and stream them from a reader to an exporter."""
