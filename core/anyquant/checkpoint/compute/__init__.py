"""Computing the planned tensors, a piece at a time."""
