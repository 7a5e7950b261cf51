"""The record's entry for a tensor that was moved on purpose, by calibration or by a rewrite."""

from anyquant.common.arrays import Array, namespace
from anyquant.dispatch.lookup import host
from anyquant.ops.metrics import pieces
from anyquant.storage.layout import TensorInfo
from anyquant.tensor import QuantizedTensor
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.record import RecordEntry


def distance_entry(plan: Plan, info: TensorInfo, value: Array | QuantizedTensor) -> RecordEntry:
    """Measure a result against the source, without kernels, so that the sums never vary."""
    new, source = _decoded(value), plan.checkpoint.original or plan.checkpoint
    xp = namespace(new)
    treatment, old = "added", xp.zeros_like(new)
    if info.name in source.tensors:
        treatment = "calibrated" if info.scheme else "rescaled"
        treatment = "rewritten" if info.name in plan.checkpoint.rewritten else treatment
        old = _decoded(source.read(info.name))
        old = xp.matrix_transpose(old) if info.name in plan.transposed else old
    squares = largest = 0.0
    for before, after in zip(pieces(old), pieces(new), strict=True):
        distances = abs(after - before)
        squares += float(xp.sum(distances * distances))
        largest = max(largest, float(xp.max(distances)))
    return RecordEntry.of(treatment, squares / info.size, largest)


def _decoded(value: Array | QuantizedTensor) -> Array:
    value = host().adopt(
        value.dequantize("float32") if isinstance(value, QuantizedTensor) else value
    )
    return namespace(value).astype(value, namespace(value).float32, copy=False)
