"""The types of this processor's own vector registers."""

from llvmlite import ir

from anyquant_backends.kernels.cpu.numba_internals import has_feature
from anyquant_backends.kernels.cpu.values import BYTE, FLOAT, SHORT, WORD

LANES = 16 if has_feature("avx512bw") else 8
RUN = 4 * LANES  # The number of bytes in a vector.
HAS_VNNI = has_feature("avx512vnni") or (LANES == 8 and has_feature("avxvnni"))

FLOATS, WORDS = ir.VectorType(FLOAT, LANES), ir.VectorType(WORD, LANES)
SHORTS, BYTES = ir.VectorType(SHORT, 2 * LANES), ir.VectorType(BYTE, 4 * LANES)
