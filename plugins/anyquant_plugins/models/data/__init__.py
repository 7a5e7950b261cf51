"""Reads calibration and evaluation data: text, JSON Lines, CSV, Parquet, images and audio."""
