"""Reads calibration and evaluation data: text, JSON Lines, CSV and Parquet files, and images."""
