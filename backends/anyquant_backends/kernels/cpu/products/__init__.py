"""Products by packed weights on the CPU.

These kernels are written as LLVM code for one scheme at a time, which makes every bit width and
group size a constant. That compiles in a fraction of a second, so nothing is cached on disk. The
result is a plain C function, which Torch's own threads can run.
"""
