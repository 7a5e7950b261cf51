"""Makes layers of the bare matrices of attention and recurrent modules.

The layer is a child named as the parameter is, without ``weight``: ``in_proj`` or ``hh_l0``. It is
part of the model only while it has a quantizer, or while the model is calibrated.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

from torch import Tensor, nn

from anyquant_backends.torch import internals
from anyquant_backends.torch.internals import children_of, hooks_of, parameters_of
from anyquant_plugins.models.frameworks.torch.forwards import FORWARDS

_MATRIX = re.compile(r"(in|q|k|v)_proj_weight|weight_(ih|hh|hr)(_l\d+(_reverse)?)?")


class Projection(nn.Linear):
    """Multiplies by its owner's ``parameter``. While that is float, the owner alone saves it."""

    def __init__(self, owner: nn.Module, parameter: str) -> None:
        nn.Module.__init__(self)  # Linear's own would allocate a weight, and draw random numbers.
        self.weight, self.parameter = parameters_of(owner)[parameter], parameter
        self.out_features, self.in_features = self.weight.shape
        self.register_parameter("bias", None)
        self.training, self.is_shared = owner.training, True
        self.is_recurrent = isinstance(owner, nn.RNNBase)

    def _save_to_state_dict(self, *arguments: Any) -> None:
        if not self.is_shared:
            super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        if not self.is_shared:
            super()._load_from_state_dict(*arguments)


class _Owner(nn.Module):
    """The mixin whose matrices come from its layers."""

    _float_class: type[Any]
    _matrices: tuple[str, ...]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._matrices:
            if (layer := children_of(self).get(_layer_name(name))) is not None:
                layer.weight = value
            parameters_of(self)[name] = value
        else:
            super().__setattr__(name, value)

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        for layer in self.children():  # Leaving the meta device makes two parameters of one.
            if isinstance(layer, Projection) and layer.is_shared:
                parameters_of(layer)["weight"] = parameters_of(self)[layer.parameter]
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (self._float_class, self._matrices), self.__getstate__()  # type: ignore[no-untyped-call]


def _layer_name(parameter: str) -> str:
    return parameter.removeprefix("weight_").removesuffix("_weight")


def _matrix(name: str, owner: nn.Module) -> Any:
    layer = children_of(owner).get(_layer_name(name))
    return parameters_of(owner)[name] if layer is None else layer.weight


@cache
def _owner_class(base: type, matrices: tuple[str, ...]) -> type:
    stock = next(stock for stock in FORWARDS if issubclass(base, stock))
    # A subclass's own forward takes precedence, and reaches ours through super().
    bases = (FORWARDS[stock],) if base is stock else (base, FORWARDS[stock])
    own = {name: property(partial(_matrix, name)) for name in matrices}
    return type(
        base.__name__, (_Owner, *bases), own | {"_float_class": base, "_matrices": matrices}
    )


def _blank(base: type, matrices: tuple[str, ...]) -> object:
    """Return an empty owner for pickle to fill. Stored pickles name this function."""
    return object.__new__(_owner_class(base, matrices))


def matrices_of(module: nn.Module) -> dict[str, str]:
    """Return the names of the module's float matrices that can be layers, by the layer's name."""
    if not isinstance(module, tuple(FORWARDS)):
        return {}
    owned = module._matrices if isinstance(module, _Owner) else ()
    return {
        _layer_name(name): name
        for name, matrix in parameters_of(module).items()
        if _MATRIX.fullmatch(name) and matrix is not None and matrix.ndim == 2
        if name in owned or not hasattr(module, _layer_name(name))
    }


def modules_of(model: nn.Module) -> dict[str, nn.Module]:
    """Return the model's named modules, with the layers that are not yet part of it."""
    modules = {}
    for path, module in model.named_modules():
        modules[path] = module
        for own in matrices_of(module):
            modules[f"{path}.{own}".lstrip(".")] = layer_at(module, own)
    return modules


def _owner_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, own = name.rpartition(".")
    return model.get_submodule(path), own


def layer_at(model: nn.Module, name: str) -> nn.Module:
    owner, own = _owner_of(model, name)
    parameter = None if own in children_of(owner) else matrices_of(owner).get(own)
    return owner.get_submodule(own) if parameter is None else Projection(owner, parameter)


def adopt(model: nn.Module, name: str, layer: nn.Module | None = None) -> nn.Module:
    """Return the named layer, after making it a part of the model that its owner calls."""
    (owner, own), layer = _owner_of(model, name), layer or layer_at(model, name)
    if name and isinstance(owner, tuple(FORWARDS)):
        if not isinstance(owner, _Owner):
            base: type = type(owner)
            owner.__class__ = _owner_class(base, tuple(matrices_of(owner).values()))
        children_of(owner).setdefault(own, layer)
        internals.refresh_recurrent_weights(owner)
    return layer


def settle(model: nn.Module) -> None:
    """Drop the matrices that were packed, and the layers that have nothing left to do."""
    for owner in [module for module in model.modules() if isinstance(module, _Owner)]:
        for own, layer in list(owner.named_children()):
            if isinstance(layer, Projection):
                weight = parameters_of(layer).get("weight")
                # A packed matrix leaves None behind, which keeps the order of the parameters.
                parameters_of(owner)[layer.parameter], layer.is_shared = weight, weight is not None
                if weight is not None and not _is_used(layer):
                    delattr(owner, own)
        if not any(isinstance(x, Projection) or _is_used(x) for x in owner.children()):
            owner.__class__ = owner._float_class
            internals.refresh_recurrent_weights(owner)


def _is_used(layer: nn.Module) -> bool:
    return bool(children_of(layer) or hooks_of(layer)[0])


@contextmanager
def calling(model: nn.Module, layers: Mapping[str, nn.Module]) -> Iterator[None]:
    """Have the model call these layers for a while."""
    with ExitStack() as stack:
        if layers:
            stack.callback(settle, model)
        for name, layer in layers.items():
            # A hook also turns off the fused kernel of TransformerEncoderLayer, which calls none.
            stack.enter_context(
                adopt(model, name, layer).register_forward_pre_hook(lambda *_: None)
            )
        yield
