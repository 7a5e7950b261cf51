"""Packed layers, calibration and training for ``torch.nn.Module``."""
