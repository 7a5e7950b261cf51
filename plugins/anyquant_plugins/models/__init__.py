"""The toolkit for models and checkpoints, which is one plugin of the tensor library."""
