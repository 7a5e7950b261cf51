"""Lets a source be a model on the Hugging Face Hub."""
