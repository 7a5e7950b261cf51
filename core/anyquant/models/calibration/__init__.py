"""Calibration layer by layer, over a backend's view of a model."""
