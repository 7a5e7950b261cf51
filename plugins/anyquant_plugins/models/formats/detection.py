"""What is known of a format without its library: its files' marks, and the extra to install."""

from importlib.util import find_spec

from anyquant import BackendError

GGUF_MAGIC = b"GGUF"
GGUF_SUFFIX, ONNX_SUFFIX = ".gguf", ".onnx"
ONNX_FOLDER = "onnx"  # The Hub keeps graphs in this subfolder, and their side files above it.
_EXTRAS = {
    "gguf": "gguf",
    "onnx": "onnx",
    "onnxruntime": "onnx",
    "tokenizers": "onnx",
    "transformers": "llm",
}


def require(library: str, purpose: str) -> None:
    if find_spec(library) is None:
        raise BackendError(
            f"{purpose} needs {library}; install anyquant's {_EXTRAS[library]} extra"
        )
