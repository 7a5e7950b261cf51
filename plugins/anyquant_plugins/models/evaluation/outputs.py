"""Measures the weight error of a quantized checkpoint against its source."""

import math
from functools import partial

from anyquant.common.arrays import LARGEST_VALUE, namespace
from anyquant.errors import CheckpointError, NonFiniteError, naming, some_of
from anyquant.ops.metrics import ErrorTotals
from anyquant.registry.entries import registry
from anyquant.storage.layout import TensorInfo
from anyquant.tensor import QuantizedTensor
from anyquant_plugins.models.checkpoint.compute.pipeline import Progress
from anyquant_plugins.models.checkpoint.plan.quantized_source import is_quantized
from anyquant_plugins.models.checkpoint.sources.pieces import cut, read_piece, row_multiple
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, open_checkpoint, roles_of
from anyquant_plugins.models.checkpoint.sources.static_scales import runtime_scales
from anyquant_plugins.models.evaluation.results import Comparison, Pairs, Result
from anyquant_plugins.models.evaluation.sources import open_output
from anyquant_plugins.models.policy.layers import ORDINARY_LAYERS

_CAST_DB = 48  # Rounding to bfloat16, the coarsest plain dtype, leaves at least this SQNR.
_UNRELATED_COSINE = 0.5  # Even 2-bit weights have a higher cosine similarity with their source.


def compare_output(
    source_name: str,
    output_name: str,
    progress: Progress,
    revision: str | None = None,
    adapter: str | None = None,
) -> Comparison:
    """Compare each quantized layer with the source's tensor of the same name.

    In an output of plain floats, the layers are the matrices that differ from the source.
    """
    source = open_checkpoint(source_name, revision=revision, adapter=adapter)
    output = open_output(output_name, source)
    unmatched = _unmatched(source, output)
    roles, pairs = roles_of(source), partial(pairs_of, source, output)
    infos = [
        info for name, info in output.tensors.items() if name in roles and name not in unmatched
    ]
    plain = not is_quantized(output)
    layers, skipped, changed, nonfinite = {}, {}, [], []
    done, total = 0, sum(info.size for info in infos)
    for info in infos:
        progress(info.name, done, total)
        done += info.size
        original, role = source.tensors[info.name], roles[info.name]
        skipped[info.name] = f"{role}, not quantized" if role in ORDINARY_LAYERS else str(role)
        if not info.size or not {info.dtype, original.dtype} <= LARGEST_VALUE.keys():
            continue
        try:
            errors = _errors(info.name, pairs(info.name))
        except NonFiniteError:  # An attention mask may hold infinity.
            skipped[info.name] = "holds NaN or infinity"
            nonfinite.append(info.name)
            continue
        sqnr = errors.report().sqnr_db
        if info.scheme or (plain and len(info.shape) > 1 and sqnr < math.inf):
            layers[info.name] = errors
            del skipped[info.name]
        elif sqnr < (math.inf if _same_precision(original, info) else _CAST_DB):
            skipped[info.name] += ", but changed"
            changed.append(info.name)
    if not layers:
        why = f"{some_of(nonfinite)}: NaN or infinity" if nonfinite else "its matrices are the same"
        raise CheckpointError(f"{output_name} has no layer to compare with {source_name}; {why}")

    tensors = output.tensors.values()
    result = Result.of(output_name, output.nbytes, tensors, layers, skipped | unmatched, pairs)
    lost = [name for name in unmatched if name in output.tensors]
    unrelated = [x.name for x in result.worst_first if x.error.cosine < _UNRELATED_COSINE]
    remarks = {
        "Unquantized tensors differ from the source ({}). Methods such as AWQ and SmoothQuant move "
        "scale factors between norms and layers on purpose, and weight error then overstates the "
        "loss; `anyquant evaluate` measures the error in the model's outputs.": changed,
        "Some layers hardly resemble the source's ({}). Check that the output was made from this "
        "source, and that its rows were not reordered.": unrelated,
        "Some of the output's tensors have no match in the source, and count only toward the "
        "size ({}).": lost,
        "Some tensors hold NaN or infinity, and count only toward the size ({}).": nonfinite,
    }
    notices = [text.format(some_of(names)) for text, names in remarks.items() if names]
    if is_quantized(source):
        notices.append(f"{source_name} is itself quantized; give the original model first.")
    return Comparison(source_name, source.nbytes, True, [result], notices)


def _unmatched(source: Checkpoint, output: Checkpoint) -> dict[str, str]:
    """Return the tensors that cannot be compared, each with the reason.

    Raise if no layer matches, or if layers are unmatched because one format renames tensors.
    """
    originals, stored, scales = source.tensors, output.tensors, runtime_scales(output)
    found = {name: "not in the output" for name in originals if name not in stored}
    for name, info in stored.items():
        if name in originals and originals[name].original_shape != info.original_shape:
            found[name] = "has another shape in the source"
        elif name not in originals and name not in scales:
            found[name] = "not in the source"
    wanted = [name for name in stored if stored[name].scheme] or list(stored)
    lost = [name for name in wanted if name in found]
    both = f"{output.source.name} with {source.source.name}"
    for format in {source.format} ^ {output.format} if lost else ():
        entry = registry().find("exporters", format)
        if entry is not None and entry.value.renames_tensors:
            cast = (
                "bf16" if any(info.dtype == "bfloat16" for info in originals.values()) else "fp16"
            )
            name, suffix = format.upper(), entry.value.suffix or "/"
            raise CheckpointError(
                f"cannot compare {both}: {name} renames tensors and reorders their rows. Compare "
                f"a {name} with a float {name}, as made by "
                f"`anyquant quantize SOURCE float{suffix} --scheme {cast}`"
            )
    if lost and lost == wanted:
        raise CheckpointError(
            f"cannot compare {both}: no layer has the same name and shape in both "
            f"({lost[0]}: {found[lost[0]]})"
        )
    return found


def pairs_of(source: Checkpoint, output: Checkpoint, name: str) -> Pairs:
    """Yield a tensor's pieces as the source's decoded values and the output's stored ones."""
    multiple = row_multiple(source.tensors[name]) if source.read_rows else None
    shape = output.tensors[name].shape
    is_flattened = shape != source.tensors[name].shape
    for rows in cut(output, name, None if is_flattened else multiple and math.lcm(multiple, 32)):
        original = read_piece(source, name, rows)
        if isinstance(original, QuantizedTensor):
            original = original.dequantize("float32")
        if is_flattened:
            original = namespace(original).reshape(original, shape)
        yield original, read_piece(output, name, rows)


def _errors(name: str, pairs: Pairs) -> ErrorTotals:
    totals = ErrorTotals()
    with naming(name):
        for original, stored in pairs:
            totals.add(original, stored)
    return totals


def _same_precision(original: TensorInfo, stored: TensorInfo) -> bool:
    return original.scheme is None and stored.dtype in (original.dtype, "float32", "float64")
