"""Runs an exported graph on the example, so that a faulty one is never published."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import anyquant as aq
from anyquant.errors import is_out_of_memory
from anyquant_plugins.models.formats.onnx.sessions import open_session
from anyquant_plugins.models.frameworks.adapter import Trace

_TOLERANCE = 0.01  # This is far above float rounding, and far below a wrong operator's effect.


def run_example(path: Path, trace: Trace, fuses: bool = True) -> list[NDArray[Any]]:
    try:
        return list(open_session(path, fuses).run(list(trace.outputs), dict(trace.feed)))
    except Exception as error:  # ONNX Runtime's errors have no common base class.
        if is_out_of_memory(error):
            raise
        raise aq.CheckpointError(f"ONNX Runtime cannot run the model's graph: {error}") from None


def check_recorded(path: Path, trace: Trace) -> None:
    """Raise unless the float graph at ``path`` computes what the model does."""
    results = run_example(path, trace, fuses=False)
    for (name, expected), found in zip(trace.outputs.items(), results, strict=True):
        # Near a tie, float rounding alone can change an index or a count.
        if expected.dtype.kind == "f" and not _is_close(found, expected):
            raise aq.CheckpointError(
                f"the recorded graph and the model differ in {name}, on the example; the model may "
                "be random, keep a state, or use an operator that is translated wrongly"
            )


def _is_close(found: NDArray[Any], expected: NDArray[Any]) -> bool:
    if found.shape != expected.shape:
        return False
    finite = np.isfinite(expected)
    found, expected = (each[finite].astype(np.float64) for each in (found, expected))
    return bool(np.linalg.norm(found - expected) <= _TOLERANCE * np.linalg.norm(expected))
