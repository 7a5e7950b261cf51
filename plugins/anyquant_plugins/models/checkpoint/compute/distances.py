"""The record's entry for a tensor that calibration or a rewrite has changed on purpose."""

from anyquant.common.arrays import Array, namespace
from anyquant.ops.metrics import pieces
from anyquant.storage.layout import TensorInfo
from anyquant.tensor import QuantizedTensor
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.record import RecordEntry
from anyquant_plugins.models.checkpoint.sources.decoding import floats_of


def distance_entry(plan: Plan, info: TensorInfo, value: Array | QuantizedTensor) -> RecordEntry:
    """Measure a result against the source, without kernels, so that the sums never vary."""
    new, source = floats_of(value), plan.checkpoint.original or plan.checkpoint
    xp = namespace(new)
    treatment, old = "added", xp.zeros_like(new)
    if info.name in source.tensors:
        treatment = "calibrated" if info.scheme else "rescaled"
        treatment = "rewritten" if info.name in plan.checkpoint.rewritten else treatment
        old = floats_of(source.read(info.name))
        old = xp.matrix_transpose(old) if info.name in plan.transposed else old
    squares = largest = 0.0
    for before, after in zip(pieces(old), pieces(new), strict=True):
        distances = abs(after - before)
        squares += float(xp.sum(distances * distances))
        largest = max(largest, float(xp.max(distances)))
    return RecordEntry.of(treatment, squares / info.size, largest)
