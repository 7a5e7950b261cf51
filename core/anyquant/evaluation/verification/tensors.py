"""Checks every stored tensor against the source's, without running a model."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from anyquant.checkpoint.compute.pipeline import Progress
from anyquant.checkpoint.sources.source import Checkpoint
from anyquant.checkpoint.sources.static_scales import runtime_scales
from anyquant.common.arrays import LARGEST_VALUE, Array, Shape, clamp, flatten, namespace, widen
from anyquant.errors import NonFiniteError, ScaleError
from anyquant.evaluation.outputs import pairs_of
from anyquant.evaluation.verification.equalization import Change, recover_factors
from anyquant.evaluation.verification.layers import StoredLayer, check_moved, check_rounding
from anyquant.tensor import QuantizedTensor

_SAMPLE = 4096  # This many values of a tensor are enough to recognize it under another name.
_NEARER = 0.8  # The noise of such a sample stays well within this ratio of two distances.


@dataclass
class TensorFindings:
    """What comparing the tensors found. The last four list the tensors that passed, by kind."""

    missing: list[str]
    unexpected: list[str]
    misshapen: list[str]
    damaged: dict[str, str] = field(default_factory=dict)
    copied: list[str] = field(default_factory=list)
    rounded: list[str] = field(default_factory=list)
    moved: list[str] = field(default_factory=list)
    rescaled: list[str] = field(default_factory=list)


def check_tensors(source: Checkpoint, output: Checkpoint, progress: Progress) -> TensorFindings:
    """Compare the output with a source that has the same names and layout."""
    wanted, stored, scales = source.tensors, output.tensors, runtime_scales(output)
    shapes = {name: info.original_shape for name, info in wanted.items() if name in stored}
    names = [name for name, shape in shapes.items() if stored[name].original_shape == shape]
    found = TensorFindings(
        missing=[name for name in wanted if name not in stored],
        unexpected=[name for name in stored if name not in wanted and name not in scales],
        misshapen=sorted(shapes.keys() - names),
    )
    moved, changed, problems = list[StoredLayer](), list[str](), dict[str, str | None]()
    done, total = 0, sum(stored[name].size for name in names)
    for name in names:
        progress(name, done, total)
        done += stored[name].size
        if not stored[name].size:
            found.copied.append(name)
        elif stored[name].scheme is None:
            (found.copied if _is_copy(source, output, name) else changed).append(name)
        else:
            is_rounded, problems[name] = _rounding_of(layer := StoredLayer(source, output, name))
            if is_rounded:
                _note(found, name, problems[name], found.rounded)
            else:
                moved.append(layer)

    found.damaged |= _misplaced(source, output, names, [each.name for each in moved] + changed)
    moved = [layer for layer in moved if layer.name not in found.damaged]
    changed = [name for name in changed if name not in found.damaged]
    matrices = [layer for layer in moved if len(shapes[layer.name]) == 2]
    explained = recover_factors(matrices, _vector_changes(source, output, changed))
    for layer in moved:
        problem = None if layer.is_rescaled else problems[layer.name]
        _note(found, layer.name, problem or check_moved(layer), found.moved)
    for name in changed:
        problem = None if name in explained else "is not quantized, but differs from the source's"
        _note(found, name, problem, found.rescaled)
    for name in sorted(scales & stored.keys()):
        if name.endswith("scale") and not _is_positive(output.read(name)):
            found.damaged[name] = "is not a positive, finite scale"
    return found


def _note(found: TensorFindings, name: str, problem: str | None, passed: list[str]) -> None:
    if problem is None:
        passed.append(name)
    else:
        found.damaged[name] = problem


def _rounding_of(layer: StoredLayer) -> tuple[bool, str | None]:
    try:
        return check_rounding(layer)
    except (NonFiniteError, ScaleError) as error:
        return True, f"cannot be decoded: {error}"


def _is_positive(values: Array) -> bool:
    xp, values = namespace(values), widen(values)
    return bool(xp.all(xp.isfinite(values) & (values > 0)))


def _is_copy(source: Checkpoint, output: Checkpoint, name: str) -> bool:
    """Return whether the output holds the source's values, at most cast to its own dtype."""
    original, dtype = source.tensors[name], output.tensors[name].dtype
    for expected, stored in pairs_of(source, output, name):
        assert not isinstance(stored, QuantizedTensor)
        xp = namespace(stored)
        if {original.dtype, dtype} <= LARGEST_VALUE.keys():
            expected, stored = widen(xp.astype(expected, stored.dtype)), widen(stored)
        if not xp.all((expected == stored) | ((expected != expected) & (stored != stored))):
            return False
    return True


def _vector_changes(source: Checkpoint, output: Checkpoint, names: list[str]) -> dict[str, Change]:
    changes = {}
    for name in names:
        info = output.tensors[name]
        if len(info.shape) == 1 and info.dtype in LARGEST_VALUE:
            xp = namespace((pairs := list(pairs_of(source, output, name)))[0][0])
            old, new = (widen(xp.concat(pieces)) for pieces in zip(*pairs, strict=True))
            if xp.all(xp.isfinite(old) & xp.isfinite(new)):
                changes[name] = old, new
    return changes


def _misplaced(
    source: Checkpoint, output: Checkpoint, names: list[str], suspects: Iterable[str]
) -> dict[str, str]:
    """Find the suspects that hold another tensor of the source, however alike the two are."""
    alike: dict[Shape, list[str]] = defaultdict(list)
    for name in names:
        if output.tensors[name].dtype in LARGEST_VALUE:
            alike[output.tensors[name].original_shape].append(name)
    suspected, found = set(suspects), {}
    for group in alike.values():
        if len(group) < 2 or suspected.isdisjoint(group):
            continue
        samples = [_samples(source, output, name) for name in group]
        nearest = _nearest_among([original for original, _ in samples])
        for own, name in enumerate(group):
            is_exact = output.tensors[name].scheme is None
            if name in suspected and (other := nearest(samples[own][1], own, is_exact)) != own:
                found[name] = f"holds the values of {group[other]}"
    return found


def _samples(source: Checkpoint, output: Checkpoint, name: str) -> tuple[Array, Array]:
    """Return the first original and stored values of a tensor, with 0 for any infinity or NaN."""
    pair = next(pairs_of(source, output, name))
    decoded = (x.dequantize("float32") if isinstance(x, QuantizedTensor) else x for x in pair)
    xp, count = namespace(pair[0]), min(output.tensors[name].size, _SAMPLE)
    firsts = (widen(flatten(values)[:count]) for values in decoded)
    original, stored = (xp.where(abs(x) < 1e15, x, xp.zeros_like(x)) for x in firsts)
    return original, stored


def _nearest_among(samples: list[Array]) -> Callable[[Array, int, bool], int]:
    xp = namespace(samples[0])
    originals = xp.stack(samples)
    lengths = clamp(xp.linalg.vector_norm(originals, axis=1), low=1e-30)

    def nearest(stored: Array, own: int, is_exact: bool) -> int:
        if is_exact:
            distances = xp.astype(xp.any(originals != stored, axis=1), xp.float32)
        else:
            length = max(float(xp.linalg.vector_norm(stored)), 1e-30)
            distances = clamp(1 - originals @ (stored / length) / lengths, low=1e-6)
        best = int(xp.argmin(distances))
        return best if distances[best] < _NEARER * distances[own] else own

    return nearest
