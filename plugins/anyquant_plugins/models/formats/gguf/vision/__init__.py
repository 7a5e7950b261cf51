"""Writes a vision tower as the ``mmproj`` file that llama.cpp loads beside the model."""
