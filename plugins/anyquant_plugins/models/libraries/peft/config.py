"""Reads ``adapter_config.json``, and refuses each kind and option that is not merged."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from anyquant import CheckpointError, FileFormatError
from anyquant_plugins.models.json_files import read_object

Value = TypeVar("Value")
Patterns = list[tuple[re.Pattern[str], Any]]

_READ = {
    *("peft_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "use_rslora"),
    *("rank_pattern", "alpha_pattern", "fan_in_fan_out", "use_dora", "modules_to_save"),
    *("ensure_weight_tying", "init_lora_weights", "task_type"),
}
# These matter only in training, or decide which tensors were saved. Any other must be off.
_WITHOUT_EFFECT = {
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "lora_dropout", "bias"),
    *("lora_bias", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_tie", "target_modules_to_tie", "megatron_core", "qalora_group_size"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
    *("merge_weights", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),
}
# The other initializations, such as PiSSA, change the base's weights before training.
_KEEPING_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")
# peft saves these heads whole for a classification task, even if the config does not list them.
_TASK_HEADS = {"SEQ_CLS": ["classifier", "score"], "TOKEN_CLS": ["classifier", "score"]}
_REMEDY = "merge it with peft, and quantize the result"


@dataclass(frozen=True)
class LoraConfig:
    """The options of a LoRA adapter that decide its merged weights."""

    base: str | None
    revision: str | None
    rank: int
    alpha: float
    ranks: Patterns
    alphas: Patterns
    is_rank_stabilized: bool
    is_dora: bool
    inputs_first: bool
    saved_modules: list[str]
    keeps_ties: bool
    task: str | None

    def rank_of(self, module: str) -> int:
        return _first_match(self.ranks, module, self.rank)

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        alpha = _first_match(self.alphas, module, self.alpha)
        return alpha / (math.sqrt(rank) if self.is_rank_stabilized else rank)

    def is_saved_whole(self, module: str) -> bool:
        """Return whether training had its own copy of this module, or of one that contains it."""
        return any(f"{name}." in f"{module}." for name in self.saved_modules)


def _first_match(patterns: Patterns, module: str, default: Value) -> Value:
    return next((value for pattern, value in patterns if pattern.match(module)), default)


def read_config(path: Path) -> LoraConfig:
    values = read_object(path)
    _check_mergeable(values, path)

    def get(key: str, kind: type, default: Any = None) -> Any:
        value = values.get(key)
        if value is not None and not isinstance(value, kind):
            raise FileFormatError(f"{path}: {key} is {value!r:.80}, which is not a {kind.__name__}")
        return default if value is None else value

    def number(key: str, value: Any, is_rank: bool) -> Any:
        is_number = type(value) in (int, float) and abs(value) < 2**63
        if not is_number or (is_rank and (value < 1 or value != int(value))):
            kind = "a positive integer" if is_rank else "a finite number"
            raise FileFormatError(f"{path}: {key} holds {value!r:.80}, which is not {kind}")
        return int(value) if is_rank else value

    def patterns(key: str, is_rank: bool) -> Patterns:
        try:
            return [
                (re.compile(rf"(.*\.)?({pattern})$"), number(key, value, is_rank))
                for pattern, value in get(key, dict, {}).items()
            ]
        except (re.error, RecursionError, OverflowError) as error:
            raise FileFormatError(f"{path}: {key} has an invalid pattern: {error}") from None

    saved = [*get("modules_to_save", list, []), *_TASK_HEADS.get(get("task_type", str), ())]
    return LoraConfig(
        base=get("base_model_name_or_path", str),
        revision=get("revision", str) or None,
        rank=number("r", values.get("r", 8), is_rank=True),
        alpha=number("lora_alpha", values.get("lora_alpha", 8), is_rank=False),
        ranks=patterns("rank_pattern", is_rank=True),
        alphas=patterns("alpha_pattern", is_rank=False),
        is_rank_stabilized=get("use_rslora", bool, False),
        is_dora=get("use_dora", bool, False),
        inputs_first=get("fan_in_fan_out", bool, False),
        saved_modules=list(map(str, saved)),
        keeps_ties=get("ensure_weight_tying", bool, False),
        task=get("task_type", str),
    )


def _check_mergeable(values: dict[str, Any], path: Path) -> None:
    kind = values.get("peft_type")
    if not isinstance(kind, str):
        raise FileFormatError(f"{path} has no peft_type, so it is not the config of a peft adapter")
    if kind != "LORA":
        raise CheckpointError(
            f"{path}: an adapter of the kind {kind!r:.80} is not merged, only LoRA"
        )
    for key, value in values.items():
        if value and key not in _READ | _WITHOUT_EFFECT:
            raise CheckpointError(f"{path}: an adapter with {key!r:.80} is not merged; {_REMEDY}")
    start = values.get("init_lora_weights")
    if isinstance(start, str) and start.lower() not in _KEEPING_THE_BASE:
        raise CheckpointError(
            f"{path}: init_lora_weights={start!r:.80} means that the adapter was trained on "
            f"changed base weights, so it is not merged; {_REMEDY}"
        )
