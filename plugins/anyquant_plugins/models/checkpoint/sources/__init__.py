"""The inputs of a run: finding and reading checkpoints, language models and calibration text."""
