"""Reads the array files of NumPy (.npy, .npz) and PyTorch (.bin, .pt, .pth)."""
