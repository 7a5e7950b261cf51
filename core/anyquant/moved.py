"""The old paths of modules that have moved, which pickles and documented imports still use."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# A package's entry also serves the modules inside it.
_MOVED = {
    "anyquant.metrics": "anyquant.ops.metrics",
    "anyquant.recipe": "anyquant.models.recipe",
    "anyquant.workflows": "anyquant.quantizers",
    **{
        f"anyquant_plugins.{name}": f"anyquant_plugins.precisions.{name}"
        for name in ("ggml", "mx", "nf4", "nvfp4")
    },
    **{
        f"anyquant_plugins.{name}": f"anyquant_plugins.methods.{name}"
        for name in ("calibrated", "cosine", "entropy", "hqq")
    },
}


class _MovedModules(MetaPathFinder, Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        for old, new in _MOVED.items():
            if name == old or name.startswith(f"{old}."):
                return ModuleSpec(name, self, loader_state=new + name.removeprefix(old))
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = import_module(module.__spec__.loader_state)


def install() -> None:
    """Go before Python's own finder, which would load a moved module a second time."""
    sys.meta_path.insert(0, _MovedModules())
