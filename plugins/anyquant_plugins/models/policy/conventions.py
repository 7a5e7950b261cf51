"""What the names of a model's layers and files mean, according to the installed plugins."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from anyquant.common.arrays import LARGEST_VALUE
from anyquant.registry.entries import registry
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.policy.layers import Role

Answer = TypeVar("Answer")


class Conventions:
    """How one model library names its layers and files.

    Each method answers only for the names that it knows, and the defaults know none. Plugins that
    were registered later are asked first. ``config`` is the content of the model's ``config.json``.
    """

    def module_role(self, module: str, config: Mapping[str, Any]) -> Role | None:
        """Return the role of a linear or convolution module, or None for an ordinary layer."""
        return None

    def tensor_roles(
        self, tensors: Mapping[str, TensorInfo], config: Mapping[str, Any] | None
    ) -> dict[str, Role]:
        """Return the roles of a checkpoint's tensors. A matrix with none is a linear layer."""
        return {}

    def tied_head(
        self,
        tensors: Mapping[str, TensorInfo],
        roles: Mapping[str, Role],
        config: Mapping[str, Any],
    ) -> tuple[str, str] | None:
        """Return the tensor names of an embedding and of the output head tied to it, or None.

        The head need not be among ``tensors``, since checkpoints often leave it out.
        """
        return None

    def rebuilt_buffers(
        self, tensors: Mapping[str, TensorInfo], config: Mapping[str, Any]
    ) -> list[str]:
        """Return the tensors that the library never loads, since it makes them from the config."""
        return []

    def fused_layer(self, weight: str) -> str | None:
        """Return a key shared by all the weights that runtimes fuse into one layer, or None."""
        return None

    def is_quantized_part(self, tensor: str) -> bool:
        """Return whether a tensor's name shows that it holds a layer's codes or scales."""
        return False

    def is_model_file(self, name: str) -> bool:
        """Return whether a file is part of a model, and so needs a lower-case name and UTF-8."""
        return False

    def is_loaded_file(self, name: str) -> bool:
        """Return whether runtimes load a file of this name with any model in the same folder."""
        return False

    def is_side_file(self, name: str) -> bool:
        """Return whether a top-level file is one that models need, so that outputs get a copy."""
        return False

    def is_adapter_file(self, name: str) -> bool:
        """Return whether a file belongs to a fine-tuning adapter, and so reaches no output."""
        return False

    def side_folders(self, names: Sequence[str], fetch: Callable[[str], Path]) -> list[str]:
        """Return the relative paths of the subfolders that are copied to outputs.

        ``names`` lists the top of the model's folder, with ``/`` after each subfolder's name.
        ``fetch(name)`` returns a local copy of one of the files.
        """
        return []

    def spare_files(self, names: Sequence[str]) -> list[str]:
        """Return the names in one folder that are other copies of weights, or left by training.

        These are never read, downloaded or copied. A subfolder's name ends in ``/``.
        """
        return []

    def is_pipeline(self, names: Sequence[str]) -> bool:
        """Return whether a folder with these names holds several models, one in each subfolder."""
        return False

    def is_fragile(self, config: Mapping[str, Any]) -> bool:
        """Return whether the default loss goal would harm this model, which then keeps 8 bits."""
        return False

    def rotates_freely(self, config: Mapping[str, Any]) -> bool:
        """Return whether this is a language model whose head has a weight of its own."""
        return False

    def default_format(self, config: Mapping[str, Any]) -> str | None:
        """Return the name of the exporter for this model when the user names none, or None."""
        return None


def all_conventions() -> list[Conventions]:
    """Return each plugin's conventions, the latest first."""
    return [entry.value for entry in reversed(registry().entries("conventions"))]


def ask_conventions(question: Callable[[Conventions], Answer]) -> Answer | None:
    """Ask each plugin's conventions, the latest first, and return the first non-empty answer."""
    return next(filter(None, map(question, all_conventions())), None)


def assign_roles(
    tensors: Mapping[str, TensorInfo], config: Mapping[str, Any] | None
) -> dict[str, Role]:
    """Return each tensor's role, judged from its name, shape and dtype."""
    named: dict[str, Role] = {}
    for entry in registry().entries("conventions"):
        named |= entry.value.tensor_roles(tensors, config)

    def role(info: TensorInfo) -> Role:
        if info.dtype not in LARGEST_VALUE:
            return Role.NOT_FLOAT
        if info.size == 0:
            return Role.EMPTY
        by_rank = {0: Role.VECTOR, 1: Role.VECTOR, 2: Role.LINEAR}
        return named.get(info.name) or by_rank.get(len(info.shape), Role.OTHER)

    return {name: role(info) for name, info in tensors.items()}


def is_head(module: str) -> bool:
    """Return whether a module's name alone marks it as part of a prediction head."""
    return any(known.module_role(module, {}) is Role.HEAD for known in all_conventions())


def fused_layer(weight: str) -> str | None:
    return ask_conventions(lambda conventions: conventions.fused_layer(weight))


def fused_siblings(tensors: Iterable[TensorInfo]) -> list[list[TensorInfo]]:
    """Return the groups of weights that runtimes fuse into one layer, such as q, k and v."""
    groups = defaultdict(list)
    for info in tensors:
        groups[fused_layer(info.name)].append(info)
    return [group for key, group in groups.items() if key and len(group) > 1]
