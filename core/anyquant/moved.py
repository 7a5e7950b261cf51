"""Keeps the module paths of version 0.1.0 importable, for pickles and documented imports."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PLUGIN_GROUPS = {
    "precisions": "ggml mx nf4 nvfp4",
    "methods": "calibrated cosine entropy hqq",
    "files": "array_files block_fp8 compressed_tensors gguf onnx",
}
# These modules were renamed. An entry for a package also covers the modules inside it.
_RENAMED = {
    "anyquant.metrics": "anyquant.ops.metrics",
    "anyquant.workflows": "anyquant.quantizers",
    **{
        f"anyquant_plugins.{name}": f"anyquant_plugins.{group}.{name}"
        for group, names in _PLUGIN_GROUPS.items()
        for name in names.split()
    },
}
# These modules no longer exist. Their old paths give access to the public names only.
_REMOVED_NAMES = """
    arrays blocks gradients hookspecs levels names options packed products recipe registration
    text_files model model.methods model.runner in_memory in_memory.adapter in_memory.distillation
    in_memory.exporting in_memory.quantizing in_memory.saving in_memory.training
    checkpoint.exporter checkpoint.files checkpoint.folders checkpoint.language_model
    checkpoint.quantizing checkpoint.reading checkpoint.role checkpoint.roles checkpoint.source
    checkpoint.streaming
"""
_REMOVED = {f"anyquant.{name}" for name in _REMOVED_NAMES.split()}
_NOW_PACKAGES = ("anyquant.methods", "anyquant.ops", "anyquant.registry")


def _public_name(name: str) -> Any:
    for module in map(import_module, ("anyquant", "anyquant.extend")):
        if name in module.__all__:
            return getattr(module, name)
    raise AttributeError(f"anyquant has no public name {name!r}")


class _OldPaths:
    """An import finder and loader that resolves the old module paths."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in _REMOVED or ".".join(name.split(".")[:2]) in _RENAMED:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name in _REMOVED:
            vars(module)["__getattr__"] = _public_name
        else:
            old = ".".join(name.split(".")[:2])
            sys.modules[name] = import_module(_RENAMED[old] + name.removeprefix(old))


def keep_old_paths() -> None:
    """Install the import hook for the old module paths."""
    # Python's own finder would load a renamed package's modules a second time, so ours goes first.
    sys.meta_path.insert(0, _OldPaths())
    for name in _NOW_PACKAGES:
        vars(import_module(name))["__getattr__"] = _public_name
