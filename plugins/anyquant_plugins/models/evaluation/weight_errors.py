"""Measures the weight error of a quantized checkpoint against its source."""

import math
from contextlib import suppress
from dataclasses import replace

from anyquant.common.arrays import LARGEST_VALUE
from anyquant.errors import BackendError, CheckpointError, NonFiniteError, naming, some_of
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.compute.pipeline import Progress
from anyquant_plugins.models.checkpoint.record import RECORD_KEY, parse_record
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from anyquant_plugins.models.checkpoint.sources.rebuilt import LEFT_OUT, rebuilt_buffers
from anyquant_plugins.models.checkpoint.sources.runtime import safetensors_metadata, verifier_of
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, is_quantized, roles_of
from anyquant_plugins.models.checkpoint.sources.static_scales import runtime_scales
from anyquant_plugins.models.evaluation.results import Comparison, Pairs, Result
from anyquant_plugins.models.evaluation.tensor_pairs import (
    comparable,
    equalized_pairs_of,
    errors_of,
    in_names_of,
    pairs_of,
    renaming_exporter,
)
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
    source = comparable(source, output := open_checkpoint(output_name))
    output = in_names_of(source, output)
    unmatched = _unmatched(source, output)
    roles, (rescaled, equalized) = roles_of(source), _equalized_layers(source, output)

    def pairs(name: str) -> Pairs:
        return (equalized_pairs_of if name in equalized else pairs_of)(source, output, name)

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
            with naming(info.name):
                errors = errors_of(pairs(info.name))
        except NonFiniteError:  # An attention mask may hold infinity.
            skipped[info.name] = "holds NaN or infinity"
            nonfinite.append(info.name)
            continue
        sqnr = errors.report().sqnr_db
        if info.scheme or (plain and len(info.shape) > 1 and sqnr < math.inf):
            layers[info.name] = errors
            del skipped[info.name]
        elif info.name in rescaled:
            skipped[info.name] += ", rescaled"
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
        "Calibration moved scale factors between the layers and other tensors ({}), so each layer "
        "is compared with the source's under the same factors.": sorted(rescaled),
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
    reasons = {name: "not in the output" for name in originals if name not in stored}
    reasons |= dict.fromkeys(rebuilt_buffers(source) - stored.keys(), LEFT_OUT)
    for name, info in stored.items():
        if name in originals and originals[name].original_shape != info.original_shape:
            reasons[name] = "has another shape in the source"
        elif name not in originals and name not in scales:
            reasons[name] = "not in the source"
    wanted = [name for name in stored if stored[name].scheme] or list(stored)
    lost = [name for name in wanted if name in reasons]
    both = f"{output.source.name} with {source.source.name}"
    for format in {source.format} ^ {output.format} if lost else ():
        if exporter := renaming_exporter(format):
            cast = (
                "bf16" if any(info.dtype == "bfloat16" for info in originals.values()) else "fp16"
            )
            name, suffix = format.upper(), getattr(exporter, "suffix", None) or "/"
            raise CheckpointError(
                f"cannot compare {both}: {name} renames tensors and reorders their rows. Compare "
                f"a {name} with a float {name}, as made by "
                f"`anyquant quantize SOURCE float{suffix} --scheme {cast}`"
            )
    if lost and lost == wanted:
        raise CheckpointError(
            f"cannot compare {both}: no layer has the same name and shape in both "
            f"({lost[0]}: {reasons[lost[0]]})"
        )
    return reasons


def _equalized_layers(source: Checkpoint, output: Checkpoint) -> tuple[set[str], set[str]]:
    """Return the floats that the record says absorbed factors, and the layers that may have any."""
    # The verifier of a folder would import Torch, which its safetensors files do not need.
    is_safetensors = output.source.path.is_dir() or output.source.path.suffix == ".safetensors"
    described = replace(source, roles=roles_of(source))
    verifier = None
    with suppress(BackendError):
        verifier = None if is_safetensors else verifier_of(described, output.format)
    metadata = safetensors_metadata if verifier is None else verifier.metadata
    record = parse_record(metadata(output, RECORD_KEY)) or {}
    if any(entry.treatment == "rewritten" for entry in record.values()):
        raise CheckpointError(
            f"a rewrite has moved the weights of {output.source.name} away from the source's on "
            "purpose, so their errors mean nothing; `anyquant evaluate` compares the outputs"
        )
    floats = {name for name, entry in record.items() if entry.treatment == "rescaled"}
    return floats, {name for name in record if floats and record[name].treatment == "calibrated"}


def _same_precision(original: TensorInfo, stored: TensorInfo) -> bool:
    return original.scheme is None and stored.dtype in (original.dtype, "float32", "float64")
