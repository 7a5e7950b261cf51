"""What a model's names mean. The core knows no names of its own, and asks plugins."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from anyquant.common.arrays import LARGEST_VALUE
from anyquant.models.layers import Role
from anyquant.registry.entries import registry
from anyquant.storage.layout import TensorInfo

Answer = TypeVar("Answer")


class Conventions:
    """How one model library names its layers and files.

    Each method answers only for the names that it knows, and these defaults know none. Later
    plugins are asked first. ``config`` is the content of the model's ``config.json``.
    """

    def module_role(self, module: str, config: Mapping[str, Any]) -> Role | None:
        """The role of a linear or convolution module that is not an ordinary layer."""
        return None

    def tensor_roles(
        self, tensors: Mapping[str, TensorInfo], config: Mapping[str, Any] | None
    ) -> dict[str, Role]:
        """The roles of a checkpoint's tensors. A matrix without one counts as a linear layer."""
        return {}

    def tied_head(
        self,
        tensors: Mapping[str, TensorInfo],
        roles: Mapping[str, Role],
        config: Mapping[str, Any],
    ) -> tuple[str, str] | None:
        """The names of an embedding and of the head that shares it, which need not be stored."""
        return None

    def fused_layer(self, weight: str) -> str | None:
        """A key that is the same for all the weights that runtimes merge into one layer."""
        return None

    def is_quantized_part(self, tensor: str) -> bool:
        """Whether a tensor's name shows that it holds a quantized layer's codes or scales."""
        return False

    def is_model_file(self, name: str) -> bool:
        """Whether a file may be part of a model, and so needs a lower-case name and UTF-8."""
        return False

    def is_loaded_file(self, name: str) -> bool:
        """Whether runtimes load a file of this name with any model whose folder holds it."""
        return False

    def default_format(self, config: Mapping[str, Any]) -> str | None:
        """The exporter to use for such a model when the user names none."""
        return None


def ask_conventions(question: Callable[[Conventions], Answer]) -> Answer | None:
    """The first answer that any plugin's conventions give."""
    answers = (question(entry.value) for entry in reversed(registry().entries("conventions")))
    return next(filter(None, answers), None)


def assign_roles(
    tensors: Mapping[str, TensorInfo], config: Mapping[str, Any] | None
) -> dict[str, Role]:
    """Tell each tensor's role from its name, shape and dtype."""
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


def fused_layer(weight: str) -> str | None:
    return ask_conventions(lambda conventions: conventions.fused_layer(weight))


def fused_siblings(tensors: Iterable[TensorInfo]) -> list[list[TensorInfo]]:
    """The groups of layers that runtimes merge into one, such as q, k and v."""
    groups = defaultdict(list)
    for info in tensors:
        groups[fused_layer(info.name)].append(info)
    return [group for key, group in groups.items() if key and len(group) > 1]
