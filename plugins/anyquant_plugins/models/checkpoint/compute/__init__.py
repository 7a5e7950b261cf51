"""Computing the planned tensors, with or without calibration, a few pieces at a time."""
