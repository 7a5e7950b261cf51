"""CUDA C kernels, compiled by NVRTC, for CuPy arrays and Torch's CUDA tensors."""
