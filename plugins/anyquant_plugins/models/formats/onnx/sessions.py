"""Runs a model in ONNX Runtime, to check it or to calibrate its activations."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper

import anyquant as aq
from anyquant.errors import is_out_of_memory, naming
from anyquant_plugins.models.calibration.chain import Step
from anyquant_plugins.models.formats.onnx.load import Model
from anyquant_plugins.models.formats.onnx.save import write_model
from anyquant_plugins.models.frameworks.adapter import Activation

Feed = dict[str, NDArray[Any]]

_FATAL_ONLY = 4


def open_session(path: Path, fuses: bool = True, exact: bool = True) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = aq.get_num_threads(), _FATAL_ONLY
    options.enable_mem_pattern = False  # It would keep a memory plan for every input shape.
    if exact:  # By default the fused kernel rounds its input to 8 bits, which hides smaller faults.
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    if not fuses:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def float_outputs(session: Any, feed: Feed) -> dict[str, NDArray[Any]]:
    names = [value.name for value in session.get_outputs()]
    results = zip(names, session.run(names, feed), strict=True)
    return {n: v for n, v in results if isinstance(v, np.ndarray) and v.dtype.kind == "f"}


def observe(
    model: Model,
    schemes: dict[str, aq.Scheme],
    feeds: Iterable[Feed],
    observer: Step,
    scratch: Path,
) -> dict[str, Activation]:
    """Return the scheme and calibrated parameters for each value in ``schemes``.

    A temporary copy of the model is written under ``scratch``.
    """
    if not schemes:
        return {}
    observers = {
        name: aq.observer(observer.method, scheme, **observer.options)
        for name, scheme in schemes.items()
    }
    model = model.copy()
    graph = model.skeleton.graph
    present = {value.name for value in graph.output}
    graph.output.extend(helper.make_empty_tensor_value_info(n) for n in schemes if n not in present)
    with TemporaryDirectory(dir=scratch) as folder:
        path = Path(folder, "float.onnx")
        write_model(model, [], path, data_file=True)
        with running("load the model"):
            session = open_session(path)
        for number, feed in enumerate(feeds):
            with running(f"run the model on sample {number}"):
                values = session.run(list(observers), feed)
            for name, value in zip(observers, values, strict=True):
                with naming(f"{name}, on sample {number}"):
                    observers[name].update(value)
        del session  # Windows cannot delete a memory-mapped file.
    rounding = {}
    for name, watcher in observers.items():
        with naming(name):
            rounding[name] = Activation(schemes[name], watcher.params())
    return rounding


@contextmanager
def running(action: str, failure: type[aq.AnyquantError] = aq.CalibrationError) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors have no common base class.
        if is_out_of_memory(error):
            raise MemoryError(f"ONNX Runtime lacks the memory to {action}: {error}") from error
        raise failure(f"ONNX Runtime cannot {action}: {error}") from None
