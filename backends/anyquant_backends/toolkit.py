"""The public names for writing Numba kernels in a plugin. Using one of them imports Numba.

A ``kernel`` is called from Python and cached on disk, and a ``helper`` is inlined into kernels. A
``Vector`` has ``LANES`` SIMD lanes of float32 or int32, and supports the usual operators.
``readable`` prepares an array for ``load``, and ``ThreadedKernels.spread`` runs a kernel on several
threads.
"""

from anyquant.common.lazy_names import attach_stub

__getattr__, __dir__, __all__ = attach_stub(__name__)
