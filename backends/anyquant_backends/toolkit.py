"""The public names for writing Numba kernels in a plugin. Importing this module imports Numba.

A ``kernel`` is called from Python and cached on disk, and a ``helper`` is inlined into kernels. A
``Vector`` has ``LANES`` SIMD lanes of float32 or int32, and supports the usual operators.
``readable`` prepares an array for ``load``, and ``ThreadedKernels.spread`` runs a kernel on several
threads.
"""

from anyquant_backends.kernels.cpu.compiler import kernel
from anyquant_backends.kernels.cpu.inlined import helper
from anyquant_backends.kernels.cpu.memory import (
    load,
    load_ints,
    load_word,
    prefetch,
    store,
    store_ints,
)
from anyquant_backends.kernels.cpu.packing import pack
from anyquant_backends.kernels.cpu.short_blocks import block_reach
from anyquant_backends.kernels.cpu.threaded import ThreadedKernels
from anyquant_backends.kernels.cpu.vectors import (
    LANES,
    Vector,
    absolute,
    bits_of,
    counting_from,
    first_true,
    float_sum,
    floats,
    from_bits,
    ints,
    lane,
    largest_lane,
    maximum,
    minimum,
    multiply_add,
    select,
    shuffler,
    smallest_lane,
    to_float,
    to_int,
)
from anyquant_backends.kernels.cpu.views import readable

__all__ = [
    "LANES",
    "ThreadedKernels",
    "Vector",
    "absolute",
    "bits_of",
    "block_reach",
    "counting_from",
    "first_true",
    "float_sum",
    "floats",
    "from_bits",
    "helper",
    "ints",
    "kernel",
    "lane",
    "largest_lane",
    "load",
    "load_ints",
    "load_word",
    "maximum",
    "minimum",
    "multiply_add",
    "pack",
    "prefetch",
    "readable",
    "select",
    "shuffler",
    "smallest_lane",
    "store",
    "store_ints",
    "to_float",
    "to_int",
]
