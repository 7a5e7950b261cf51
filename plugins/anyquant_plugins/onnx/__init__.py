"""ONNX models, which ONNX Runtime runs."""

from anyquant import hookimpl
from anyquant.extend import Register


@hookimpl
def anyquant_readers(register: Register) -> None:
    pass
