"""Tells a lack of memory from the other failures of a library, which may share its error type."""

import re

# NumPy and CuPy raise a MemoryError. Torch, ONNX Runtime and protobuf say it only in words.
_WORDS = re.compile(
    r"out of memory|not enough memory|(can't|cannot|failed to) allocate memory"
    r"|bad[_ ]alloc|alloc[_ ]failed",
    re.IGNORECASE,
)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or _WORDS.search(str(error)) is not None
