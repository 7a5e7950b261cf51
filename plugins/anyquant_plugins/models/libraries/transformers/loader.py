"""Chooses the class in which a checkpoint is run for calibration and evaluation."""

import re
from contextlib import suppress
from functools import partial
from typing import Any

import transformers as hf

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.libraries.transformers import skeleton, survey
from anyquant_plugins.models.libraries.transformers.architecture import class_name
from anyquant_plugins.models.libraries.transformers.causal import CausalModel
from anyquant_plugins.models.libraries.transformers.model import TransformersModel
from anyquant_plugins.models.libraries.transformers.runtime import is_sentence_transformer


def load(checkpoint: Checkpoint, device: Any) -> TransformersModel:
    """Run a language model as a causal one, even if it was saved without its tied head."""
    config, stored = skeleton.load_config(checkpoint), checkpoint.config or {}
    saved, kind = class_name(stored) or "", type(config)
    generates = saved.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
    if not config.is_encoder_decoder and (generates or _may_be_decoder(checkpoint, kind, saved)):
        make = partial(hf.AutoModelForCausalLM.from_config, trust_remote_code=False)
        if kind not in hf.MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(config, "vision_config"):
            make = survey.model_class(stored)._from_config  # type: ignore[assignment]
        with suppress(*() if generates or not saved else (aq.CheckpointError,)):
            model = CausalModel(checkpoint, skeleton.build(checkpoint, make), device)
            if model.is_causal():
                return model
    built = skeleton.build(checkpoint, survey.model_class(stored)._from_config)
    return TransformersModel(checkpoint, built, device)


def _may_be_decoder(checkpoint: Checkpoint, kind: type, saved: str) -> bool:
    is_bare = not re.search("For[A-Z]", saved) and not is_sentence_transformer(checkpoint)
    is_encoder = kind in hf.MODEL_FOR_MASKED_LM_MAPPING
    return is_bare and kind in hf.MODEL_FOR_CAUSAL_LM_MAPPING and not is_encoder
