"""Converts between the transforms of schemes and a config's ``transform_config``.

A runtime multiplies each run of a layer's input by a stored matrix of -1 and 1, and divides by the
root of its size. The layers of one group share that matrix, so it is stored once.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import anyquant as aq
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.sources.source import Source
from anyquant_plugins.models.policy.layers import module_name

_TYPES = {"h": "random-hadamard", "w": "hadamard"}
_OFFLINE = ("weight_input", "weight_output")  # These are already part of the stored weights.
_LARGEST = 2**12


def check(scheme: aq.Scheme, activations: aq.Scheme | None) -> None:
    if (transform := scheme.transform) is not None and not _is_storable(transform):
        raise aq.SchemeError(
            f"compressed-tensors holds -hN and -wN for a power of two up to {_LARGEST}, not the "
            f"transform of {scheme}; use --format anyquant for it"
        )
    if activations is not None and activations.transform != transform:
        raise aq.SchemeError(
            f"runtimes round a layer's input after rotating it, so {scheme} weights and "
            f"{activations} activations need the same transform"
        )


def _is_storable(transform: aq.Transform) -> bool:
    size = transform.size or 0
    return transform.name in _TYPES and size.bit_count() == 1 and size <= _LARGEST


def layer_groups(plan: Plan) -> dict[aq.Transform, list[TensorInfo]]:
    groups: dict[aq.Transform, list[TensorInfo]] = {}
    for info in plan.quantized:
        if info.scheme is not None and info.scheme.transform is not None:
            groups.setdefault(info.scheme.transform, []).append(info)
    return groups


def group_name(transform: aq.Transform) -> str:
    return f"{transform.name}{transform.size}"


def matrix_name(info: TensorInfo, transform: aq.Transform) -> str:
    return f"{module_name(info.name)}.{group_name(transform)}_input.weight"


def matrix_of(transform: aq.Transform) -> NDArray[np.float32]:
    signs: NDArray[np.float32] = np.sign(transform.forward(np.eye(transform.size or 0, dtype="f4")))
    return signs


def described(transform: aq.Transform, targets: list[str]) -> dict[str, Any]:
    return {
        "type": _TYPES[transform.name],
        "apply": [
            {"targets": targets, "location": "input", "inverse": False, "ignore": []},
            {"targets": targets, "location": "weight_input", "inverse": True, "ignore": []},
        ],
        "randomize": False,
        "requires_grad": False,
        "head_dim": transform.size,
        "precision": "torch.float32",
    }


def read_transforms(
    source: Source, config: Mapping[str, Any], widths: Mapping[str, int]
) -> tuple[dict[str, aq.Transform], list[str]]:
    """Return the transform of each quantized module, and the names of the stored matrices.

    ``widths`` has the number of inputs of each quantized module.
    """
    by_module: dict[str, aq.Transform] = {}
    matrices: list[str] = []
    try:
        for name, group in (config.get("transform_config") or {}).get("config_groups", {}).items():
            stored = [array for array in source.arrays if f".{name}_input." in array]
            matrices += stored
            for step in (entry for entry in group["apply"] if entry["location"] not in _OFFLINE):
                if step["location"] != "input":
                    raise aq.FileFormatError(f"it transforms the {step['location']} of layers")
                transforms: dict[int, aq.Transform] = {}
                for module in _targeted(source, config, step, widths):
                    if module in by_module:
                        raise aq.FileFormatError(f"it transforms the input of {module} twice")
                    if (size := group.get("head_dim") or widths[module]) not in transforms:
                        transforms[size] = _transform(source, group, step, stored, size)
                    by_module[module] = transforms[size]
    except aq.FileFormatError as error:
        problem = f"anyquant cannot read the transform_config of {source.name}: {error}"
        raise aq.FileFormatError(problem) from None
    except (AttributeError, KeyError, TypeError, re.error) as error:
        problem = f"the transform_config of {source.name} is malformed: {error!r}"
        raise aq.FileFormatError(problem) from None
    return by_module, matrices


def _targeted(
    source: Source, config: Mapping[str, Any], step: Mapping[str, Any], widths: Mapping[str, int]
) -> list[str]:
    """Return the modules that one step targets.

    A checkpoint records no classes, so the quantized and the ignored modules count as Linear.
    """
    floats = [module_name(name) for name in source.arrays if name.endswith(".weight")]
    ignored = set(config.get("ignore") or ()) & {*floats, "lm_head"}  # A tied head is not stored.
    linear = {*widths, *(name for name in ignored if "embed" not in name)}
    modules = [
        name
        for name in dict.fromkeys([*widths, *floats, *sorted(linear)])
        if _matches(name, step["targets"]) or ("Linear" in step["targets"] and name in linear)
        if not _matches(name, step.get("ignore") or ())
    ]
    if others := [name for name in modules if name not in widths]:
        raise aq.FileFormatError(f"it transforms the input of {others[0]}, which is not quantized")
    return modules


def _matches(module: str, targets: Iterable[str]) -> bool:
    return any(re.match(x[3:], module) if x.startswith("re:") else x == module for x in targets)


def _transform(
    source: Source, group: Mapping[str, Any], step: Mapping[str, Any], stored: list[str], size: int
) -> aq.Transform:
    if group.get("randomize"):
        raise aq.FileFormatError("it permutes the rows of its matrices at random")
    if not (isinstance(size, int) and size > 1 and size.bit_count() == 1):
        raise aq.FileFormatError(f"it transforms runs of {size!r} values, which is no power of two")
    signed, unsigned = (aq.get_scheme(f"int8-{name}{size}").transform for name in _TYPES)
    assert signed is not None
    assert unsigned is not None
    if group["type"] == _TYPES["w"]:
        return unsigned
    fitting = [name for name in stored if source.stored(name).shape == (size, size)]
    if group["type"] == _TYPES["h"] and fitting and not step.get("inverse"):
        wanted = matrix_of(signed)
        if all(np.array_equal(source.arrays[name].read(name, None), wanted) for name in fitting):
            return signed
    raise aq.FileFormatError(f"it has a {group['type']} matrix that is not anyquant's own")
