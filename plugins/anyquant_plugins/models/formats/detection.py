"""What is known of a format without its library: its files' marks, and the extra to install."""

from importlib.util import find_spec

from anyquant import BackendError

GGUF_MAGIC = b"GGUF"
GGUF_SUFFIX, ONNX_SUFFIX = ".gguf", ".onnx"
_EXTRAS = {"gguf": "gguf", "onnx": "onnx", "onnxruntime": "onnx"}


def require(library: str, purpose: str) -> None:
    if find_spec(library) is None:
        raise BackendError(
            f"{purpose} needs {library}; install anyquant's {_EXTRAS[library]} extra"
        )
