"""A seeded tiny float32 model of each type in transformers, with inputs that run it.

If SWEEP_CACHE names a folder, the models and their inputs are kept there between runs.
"""

import hashlib
import json
import os
import shutil
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from unittest import mock

import torch
import transformers as hf
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from transformers.models.auto import modeling_auto

from sweep.tiny_configs import VARIANTS, tiny_config
from sweep.tiny_inputs import candidate_inputs

MOST_VALUES = 12_000_000
# Rounding to float32 moves an output by about 1e-6 of its largest value, and int4 by about 1e-1.
TOLERANCE = 1e-4

# A type is built for the first of these tasks that it has. Encoders such as BERT also have a causal
# class, which their checkpoints hardly use, so that task comes after masked language modelling.
TASKS = """
    IMAGE_TEXT_TO_TEXT SPEECH_SEQ_2_SEQ SEQ_TO_SEQ_CAUSAL_LM MASKED_LM CAUSAL_LM MULTIMODAL_LM CTC
    ZERO_SHOT_IMAGE_CLASSIFICATION IMAGE_CLASSIFICATION OBJECT_DETECTION SEMANTIC_SEGMENTATION
    UNIVERSAL_SEGMENTATION DEPTH_ESTIMATION VIDEO_CLASSIFICATION AUDIO_CLASSIFICATION
    SEQUENCE_CLASSIFICATION
""".split()  # noqa: SIM905
CLASS_TABLES = [
    *(getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES", {}) for task in TASKS),
    modeling_auto.MODEL_MAPPING_NAMES,
    *(table for name, table in vars(modeling_auto).items() if name.startswith("MODEL_FOR_")
      and name.endswith("_MAPPING_NAMES")),
]  # fmt: skip
CLASSES = ChainMap(*CLASS_TABLES)
# The types without a class are the sub-configs of others.
NAMES = sorted([*(name for name in hf.CONFIG_MAPPING.keys() if name in CLASSES), *VARIANTS])  # noqa: SIM118


class NotBuildableError(Exception):
    """No tiny float model of this type was found that runs, saves and loads again."""


@dataclass(frozen=True)
class Tiny:
    """A saved float model. ``prompt`` names the inputs with which it generates, if it can."""

    folder: Path
    model_class: type
    inputs: dict
    prompt: list | None


def tiny(name, scratch):
    """Return the tiny model of a type, from the cache or else newly built under ``scratch``."""
    cache = os.environ.get("SWEEP_CACHE")
    home = (Path(cache) / _builder_version() if cache else scratch) / name
    record = home / "record.json"
    if not record.exists():
        home.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(mkdtemp(prefix=".", dir=home.parent))
        # Some default configs name a backbone on the Hub.
        with mock.patch.object(constants, "HF_HUB_OFFLINE", True):
            (draft / record.name).write_text(json.dumps(_build(name, draft)))
        try:
            draft.rename(home)
        except OSError:  # Another run that shares the cache has built the same model.
            shutil.rmtree(draft)
    facts = json.loads(record.read_text())
    if "failure" in facts:
        raise NotBuildableError(facts["failure"])
    inputs = load_file(home / "inputs.safetensors")
    return Tiny(home / "model", getattr(hf, facts["class"]), inputs, facts["prompt"])


def outputs_of(model, inputs):
    """Run the model, and return every floating-point tensor of its output by name."""
    torch.manual_seed(0)  # Some models draw masks or noise even in evaluation mode.
    with torch.no_grad():
        return dict(_float_tensors("output", model(**_copied(inputs))))


def generate(model, inputs, prompt):
    """Generate two tokens greedily from the inputs that ``prompt`` names."""
    torch.manual_seed(0)
    given = _copied({name: inputs[name] for name in prompt})
    return model.generate(**given, max_new_tokens=2, min_new_tokens=2, do_sample=False)


def differences(actual, expected, tolerance=TOLERANCE):
    """Describe each expected tensor that is absent or differs by more than float rounding."""
    found = []
    for name, wanted in expected.items():
        if name not in actual or actual[name].shape != wanted.shape:
            found.append(f"{name} is absent or has another shape")
            continue
        # Masked logits are infinite or nearly so, and must not set the scale of the others.
        largest = wanted.abs().where(wanted.abs() < 1e30, 0).max().item()
        if not torch.allclose(actual[name], wanted, rtol=tolerance, atol=tolerance * largest):
            distance = (actual[name] - wanted).abs().max()
            found.append(f"{name} is off by {distance:.2g}, and its largest value is {largest:.2g}")
    return found


def describe(error):
    """Return an exception's type and the start of its message, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _copied(inputs):
    return {name: value.clone() for name, value in inputs.items()}


def _float_tensors(name, value):
    if isinstance(value, torch.Tensor):
        if value.is_floating_point() and value.numel():
            yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _float_tensors(f"{name}.{key}", item)


def _builder_version():
    sources = b"".join(
        path.read_bytes() for path in sorted(Path(__file__).parent.glob("tiny_*.py"))
    )
    return f"{hf.__version__}-{hashlib.sha256(sources).hexdigest()[:8]}"


def _build(name, home):
    """Save the model and its inputs under ``home``, and return what there is to record of it."""
    model_type = VARIANTS[name][0] if name in VARIANTS else name
    listed = CLASSES[model_type]
    class_name = listed if isinstance(listed, str) else listed[0]
    failures = []
    for derive in (False, True):
        try:
            model = _seeded_model(getattr(hf, class_name), tiny_config(name, derive))
            inputs = _working_inputs(model)
            _fit_batch_norms(model, inputs)
            outputs = outputs_of(model, inputs)
            shutil.rmtree(home / "model", ignore_errors=True)
            model.save_pretrained(home / "model")
            loaded = type(model).from_pretrained(home / "model")
            changes = differences(outputs_of(loaded, inputs), outputs, TOLERANCE / 10)
            assert not changes, f"after saving and loading, {changes[0]}"
        except Exception as error:
            failures.append(describe(error))
            continue
        save_file(_copied(inputs), home / "inputs.safetensors")
        return {"class": class_name, "prompt": _working_prompt(loaded, inputs)}
    shutil.rmtree(home / "model", ignore_errors=True)
    return {"failure": " | ".join(dict.fromkeys(failures))}


def _seeded_model(model_class, config):
    if model_class.config_class is type(text := getattr(config, "text_config", None)):
        config = text
    with torch.device("meta"):
        outline = model_class(config)
    size = sum(tensor.numel() for tensor in [*outline.parameters(), *outline.buffers()])
    if size > MOST_VALUES:
        largest = max(outline.named_parameters(), key=lambda item: item[1].numel())
        raise NotBuildableError(f"{size:,} values remain; {largest[0]} is {list(largest[1].shape)}")
    torch.manual_seed(0)
    model = model_class(config).float().eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # Frozen parameters, such as sinusoidal positions, are not always saved.
            if parameter.requires_grad and parameter.numel():
                _randomize(name, parameter)
    return model


def _randomize(name, parameter):
    """Give each layer a gain near one. The usual initial values leave some without any effect."""
    if parameter.squeeze().ndim > 1:
        is_convolution = parameter.ndim > 2 and name.endswith("weight")
        fan_in = parameter[0].numel() if is_convolution else parameter.shape[-1]
        parameter.normal_(std=fan_in**-0.5)
    elif parameter.abs().max() < 0.1 and "bias" not in name:
        parameter.uniform_(0.25, 0.5)  # Gates and some scales start at or near zero.
    else:
        parameter.mul_(1 + 0.1 * torch.randn_like(parameter))
        parameter.add_(0.02 * torch.rand_like(parameter))


def _working_inputs(model):
    torch.manual_seed(0)
    failures = []
    for inputs in list(candidate_inputs(model)):
        try:
            outputs = outputs_of(model, inputs)
        except Exception as error:
            failures.append(describe(error))
            continue
        if outputs and not any(value.isnan().any() for value in outputs.values()):
            return inputs
        failures.append("the outputs are empty or hold NaN")
    raise NotBuildableError(failures[0] if failures else "no inputs are known for this model")


def _fit_batch_norms(model, inputs):
    """Make each batch norm normalize, since the signal would die out in a deep network."""

    def fit(norm, arguments):
        norm.running_var.fill_(arguments[0].square().mean())

    norms = [m for m in model.modules() if getattr(m, "running_var", None) is not None]
    hooks = [norm.register_forward_pre_hook(fit) for norm in norms]
    if hooks:
        outputs_of(model, inputs)
    for hook in hooks:
        hook.remove()


def _working_prompt(model, inputs):
    if not hasattr(model, "generate"):
        return None
    for prompt in ([name for name in inputs if name != "decoder_input_ids"], list(inputs)):
        try:
            generate(model, inputs, prompt)
        except Exception:
            continue
        return prompt
    return None
