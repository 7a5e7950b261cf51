"""The row of data that says how one type of transformers model is written as GGUF."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from anyquant_plugins.models.formats.gguf.config_values import JsonValues

SILU = {"hidden_act": ("silu", "swish")}


@dataclass(frozen=True)
class GgufFamily:
    """How one model type of transformers is written as GGUF.

    Tensors are listed by their names in transformers, with spaces between. ``{a,b}`` stands for
    both choices, and ``*`` for each expert, which the source may also have fused. A condition is
    a key of the config that must be true, ``"not KEY"``, or ``""`` for always. A GGUF key is
    written as in ``gguf.Keys``, such as ``"{arch}.logit_scale"``.

    Attributes:
        architecture: llama.cpp's name for the family.
        block: the tensors of each layer, by condition.
        outer: the other tensors, by condition. The token embedding is the first.
        prefix: what comes before the names of all those in a saved model.
        stack: the module that holds the layers.
        head: the name of the output layer's weight. An encoder has ``""``.
        names: GGUF's name for each tensor that ``gguf.TensorNameMap`` lacks or gets wrong.
        operations: for each named operation, in order, a pattern of the GGUF names that it is for.
        unused: by condition, a pattern of the tensors that a source may have and the file lacks.
        defaults: the values that transformers uses for keys that the config lacks.
        aliases: for some of the usual keys of a config, this type's own.
        fixed: for each key that llama.cpp does not read, the values that it implements.
        counts: the config's key for each further GGUF key that holds a positive integer.
        numbers: the same for positive floats.
        settings: a function from the model to any other GGUF keys and their values.
        by_layer: a function from the model and a layer's index to that layer's own config values.
        scalings: the kinds of RoPE scaling that llama.cpp applies. None means no RoPE at all.
        lacks_window: whether llama.cpp ignores the config's ``sliding_window``.
        model_class: the class of transformers that a GGUF file is read as, if it can be.
    """

    architecture: str
    block: Mapping[str, str]
    outer: Mapping[str, str] = field(default_factory=lambda: {"": "{embed_tokens,norm}.weight"})
    prefix: str = "model."
    stack: str = "layers"
    head: str = "lm_head.weight"
    names: Mapping[str, str] = field(default_factory=dict)
    operations: Mapping[str, str] = field(default_factory=dict)
    unused: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=SILU.copy)
    counts: Mapping[str, str] = field(default_factory=dict)
    numbers: Mapping[str, str] = field(default_factory=dict)
    settings: Callable[["ModelSpec"], Mapping[str, Any]] = lambda model: {}
    by_layer: Callable[["ModelSpec", int], Mapping[str, Any]] = lambda model, index: {}
    scalings: Collection[str] | None = ("linear", "yarn")
    lacks_window: bool = False
    model_class: str | None = None


@dataclass(frozen=True)
class ModelSpec:
    """A model, or one of its layers. ``model[key]`` is a positive integer of its config."""

    family: GgufFamily
    config: JsonValues
    pooling: str | None  # An embedding model has "mean", "cls", "last" or "none".

    def __getitem__(self, key: str) -> int:
        return self.config.count(key)

    def layer(self, index: int) -> "ModelSpec":
        values = {**self.config.values, **self.family.by_layer(self, index), "layer": index}
        return replace(self, config=JsonValues(self.config.path, values))

    def meets(self, condition: str) -> bool:
        key = condition.removeprefix("not ")
        return not key or bool(self.config.get(key)) == (key == condition)

    @property
    def architecture(self) -> str:
        return self.family.architecture

    @property
    def layers(self) -> int:
        return self["num_hidden_layers"]

    @property
    def width(self) -> int:
        return self["hidden_size"]

    @property
    def heads(self) -> int:
        return self["num_attention_heads"]

    @property
    def key_heads(self) -> int:
        return self.config.count("num_key_value_heads", self.heads)

    @property
    def head_size(self) -> int:
        return self.config.count("head_dim", self.width // self.heads)

    @property
    def context(self) -> int:
        return self["max_position_embeddings"]

    @property
    def vocabulary(self) -> int:
        return self["vocab_size"]
