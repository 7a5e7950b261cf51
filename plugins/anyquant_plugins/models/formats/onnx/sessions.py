"""Opens a model in ONNX Runtime, to calibrate or to check it."""

from pathlib import Path
from typing import Any

from numpy.typing import NDArray

import anyquant as aq

Feed = dict[str, NDArray[Any]]

_FATAL_ONLY = 4


def open_session(path: Path, fuses: bool = True) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = aq.get_num_threads(), _FATAL_ONLY
    options.enable_mem_pattern = False  # It would keep a memory plan for every input shape.
    # By default the fused kernel rounds its input to 8 bits, which would hide smaller faults.
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    if not fuses:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
