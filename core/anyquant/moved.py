"""Keeps the module paths importable that the pickles of earlier releases name."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_MODELS = "anyquant_plugins.models"
# Each row has an old package, the new one, and its modules, as NAME or as OLD=NEW.
_ROWS = (
    ("anyquant", "anyquant.ops", "metrics"),
    ("anyquant", "anyquant.trees", "recipe"),
    ("anyquant.models", "anyquant.trees", "recipe"),
    (
        "anyquant.workflows",
        "anyquant.quantizers",
        "choices clipping config fp8 model post_training stateless",
    ),
    ("anyquant_plugins", "anyquant_plugins.methods", "cosine entropy"),
    ("anyquant.checkpoint", f"{_MODELS}.checkpoint", "report"),
    ("anyquant.checkpoint", f"{_MODELS}.policy", "role=layers"),
    ("anyquant.models", f"{_MODELS}.policy", "layers"),
    ("anyquant.in_memory", f"{_MODELS}.frameworks", "adapter"),
    ("anyquant.models.in_memory", f"{_MODELS}.frameworks", "adapter"),
    *(
        (package, f"{_MODELS}.calibration.methods", "compensated equalizing=equalization gptq")
        for package in ("anyquant_plugins.calibrated", "anyquant_plugins.methods.calibrated")
    ),
    (
        "anyquant_plugins.transformers",
        f"{_MODELS}.libraries.transformers",
        "experts placement pretrained",
    ),
    ("anyquant_backends", _MODELS, "torch_toolkit"),
    (
        "anyquant_backends.torch",
        f"{_MODELS}.frameworks.torch",
        "adapter fp8 layers parameters replicas",
    ),
)
_MOVED = {
    f"{old}.{module.partition('=')[0]}": f"{new}.{module.rpartition('=')[2]}"
    for old, new, modules in _ROWS
    for module in modules.split()
}
# These modules were split, so each gets the names of several.
_SPLIT = {
    "anyquant_backends.torch.quantizers": (
        f"{_MODELS}.frameworks.torch.quantizers",
        f"{_MODELS}.frameworks.torch.training_rounder",
    ),
}


class _OldPaths:
    """An import finder and loader for the old modules. Their old packages are empty."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        is_old = any(f"{old}.".startswith(f"{name}.") for old in (*_MOVED, *_SPLIT))
        return ModuleSpec(name, self, is_package=True) if is_old else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in _MOVED:
            sys.modules[module.__name__] = import_module(_MOVED[module.__name__])
        for part in _SPLIT.get(module.__name__, ()):
            vars(module).update(vars(import_module(part)) | vars(module))


def keep_pickled_paths() -> None:
    """Install the import hook, which is asked only about modules that do not exist."""
    sys.meta_path.append(_OldPaths())
