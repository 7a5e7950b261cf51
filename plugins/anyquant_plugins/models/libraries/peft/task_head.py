"""Turns a language model into the classifier that an adapter was trained as."""

import re
from dataclasses import replace
from typing import Any

from anyquant import CheckpointError
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.libraries.peft.changes import Change
from anyquant_plugins.models.libraries.transformers.description import class_name

_CLASS_ENDINGS = {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification"}
_LANGUAGE_MODEL = re.compile(r"(\w+?)(ForCausalLM|LMHeadModel|ForMaskedLM)")
_WORD_HEAD = re.compile(r"(lm_head|embed_out|cls|vocab_(transform|layer_norm|projector))\.")
_TASK_HEAD = re.compile(r"(score|classifier|pre_classifier)\.")
_LAST_LAYERS = ("classifier.out_proj.weight", "classifier.weight", "score.weight")
# These masked models' classifiers need no tensor but the base's and those that peft saves.
_MASKED_TYPES = ("bert", "roberta", "xlm-roberta", "camembert", "distilbert")


def with_task_head(
    base: Checkpoint, changes: dict[str, Change], task: str | None
) -> tuple[Checkpoint, dict[str, Any] | None]:
    """Return the base and its config, with any new head of the adapter in place of its own."""
    config = base.config
    head = {
        name: saved
        for name, change in changes.items()
        if _TASK_HEAD.match(name) and (saved := change.own_copy or change.saved)
    }
    last = next((head[name].info for name in _LAST_LAYERS if name in head), None)
    model = _LANGUAGE_MODEL.fullmatch(class_name(config or {}) or "")
    if not (config and model and last and last.shape and task in _CLASS_ENDINGS):
        return base, config
    if model[2] == "ForMaskedLM" and config.get("model_type") not in _MASKED_TYPES:
        return base, config
    needs_pooler = config.get("model_type") == "bert" and task == "SEQ_CLS"
    if needs_pooler and not any("pooler." in name for name in [*base.tensors, *changes]):
        raise CheckpointError("it was trained on a random pooler, which it did not save")
    tensors = {name: info for name, info in base.tensors.items() if not _WORD_HEAD.match(name)}
    dtype = max(tensors.values(), key=lambda info: info.size).dtype
    tensors |= {name: TensorInfo(name, saved.info.shape, dtype) for name, saved in head.items()}
    labels = {str(number): f"LABEL_{number}" for number in range(last.shape[0])}
    config = {
        key: value for key, value in config.items() if key not in ("num_labels", "_num_labels")
    }
    config |= {"architectures": [model[1] + _CLASS_ENDINGS[task]], "tie_word_embeddings": False}
    if len(config.get("id2label") or ()) != len(labels):
        config |= {"id2label": labels, "label2id": {name: int(n) for n, name in labels.items()}}
    notice = f"The adapter's head makes the model a {config['architectures'][0]}."
    return replace(base, tensors=tensors, notices=(*base.notices, notice)), config
