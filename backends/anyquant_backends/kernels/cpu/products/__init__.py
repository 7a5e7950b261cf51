"""Products by packed weights on the CPU.

These kernels run on ``Value``s without Numba, for one scheme at a time, so every bit width and
group size is a constant. That compiles in a fraction of a second, so nothing is cached on disk. The
result is a plain C function, which Torch's own threads can run.
"""
