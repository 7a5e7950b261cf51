"""Runs the float model in ONNX Runtime to calibrate activation scales and zero points."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from onnx import helper

import anyquant as aq
from anyquant.errors import is_out_of_memory, naming
from anyquant_plugins.models.formats.onnx.load import Model
from anyquant_plugins.models.formats.onnx.save import write_model
from anyquant_plugins.models.formats.onnx.sessions import Feed, open_session
from anyquant_plugins.models.frameworks.adapter import Activation


def observe(
    model: Model, schemes: dict[str, aq.Scheme], feeds: Iterable[Feed], observer: str, scratch: Path
) -> dict[str, Activation]:
    """Return the scheme and calibrated parameters for each value in ``schemes``.

    A temporary copy of the model is written under ``scratch``.
    """
    if not schemes:
        return {}
    observers = {name: aq.observer(observer, scheme) for name, scheme in schemes.items()}
    model = model.copy()
    graph = model.skeleton.graph
    present = {value.name for value in graph.output}
    graph.output.extend(helper.make_empty_tensor_value_info(n) for n in schemes if n not in present)
    with TemporaryDirectory(dir=scratch) as folder:
        path = Path(folder, "float.onnx")
        write_model(model, [], path, data_file=True)
        with _running("load the model"):
            session = open_session(path)
        for number, feed in enumerate(feeds):
            with _running(f"run the model on sample {number}"):
                values = session.run(list(observers), feed)
            for name, value in zip(observers, values, strict=True):
                with naming(f"{name}, on sample {number}"):
                    observers[name].update(value)
        del session  # Windows cannot delete a memory-mapped file.
    found = {}
    for name, each in observers.items():
        with naming(name):
            found[name] = Activation(schemes[name], each.params())
    return found


@contextmanager
def _running(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors have no common base class.
        if is_out_of_memory(error):
            raise MemoryError(f"ONNX Runtime lacks the memory to {action}: {error}") from error
        raise aq.CalibrationError(f"ONNX Runtime cannot {action}: {error}") from None
