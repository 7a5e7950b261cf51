"""Every model type of transformers that is written as GGUF agrees with it in llama.cpp.

`-k qwen3.5` selects some models, and `-rP -k types_that_convert` shows the list of types.
"""

import json
import re
from unittest import mock

import pytest
import transformers as hf

import anyquant as aq
import llama_cpp
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, Source
from anyquant_plugins.models.formats.gguf.families import FAMILIES, WRAPPERS, model_of
from anyquant_plugins.models.formats.gguf.header import parse_header
from anyquant_plugins.models.formats.gguf.hyperparameters import settings_of
from anyquant_plugins.models.formats.gguf.mixtures import MIXTURES
from anyquant_plugins.models.formats.gguf.tensor_names import entries_of
from anyquant_plugins.models.formats.gguf.writer import GgufExporter
from gguf_checks import assert_agrees, assert_same_tokens, divergences, write_variant
from gguf_variants import VARIANTS

pytestmark = [
    pytest.mark.needs("torch", "gguf", "sentencepiece", "transformers"),
    pytest.mark.llama_cpp,
    pytest.mark.sweep,
]

ENCODERS = {"bert", "modernbert"}  # test_embeddings.py runs these.
# Gemma 3n's tower needs timm, so test_architectures.py makes that wrapper from the language model.
UNBUILT = {"gemma3n"}
# Each of these comes from one tensor with another, whose type it has, or else stays float.
DERIVED = {
    "qwen3_next": r"attn_gate",
    "deepseek_v3": r"attn_[kv]_b",
    "glm4_moe_lite": r"attn_[kv]_b",
    "gemma3n_text": r"blk\.2\d\.attn_[kv]\.",
}


def types_of(name):
    kind, _, settings = VARIANTS[name]
    return frozenset({kind, settings.get("wrapper", {}).get("model_type", kind)})


# One variant of each type is enough, unless the type has experts only in some.
NAMES = [*{types_of(name): name for name in reversed(VARIANTS)}.values(), "gemma4-moe"]
TEXT_MODELS = [name for name in NAMES if "wrapper" not in VARIANTS[name][2]]


def described(config, folder):
    """The metadata, and the tensors, that a config alone gives."""
    source = Source("model", folder)
    model = model_of(Checkpoint(source, "", {}, None, 0, model_config=config))
    has_head = not model.config.flag("tie_word_embeddings") and bool(model.family.head)
    return settings_of(model), [(own.name, own.shape) for own in entries_of(model, has_head)]


def planned_types(source, out, mixture):
    """The types in the header of the file. Filling it would take long for most mixtures."""
    layouts, lay_out = [], GgufExporter.lay_out

    def keep(*arguments):
        layouts.append(lay_out(*arguments))
        return layouts[-1]

    with mock.patch.object(GgufExporter, "lay_out", keep):
        aq.quantize_checkpoint(source, out, mixture, dry_run=True)
    with (path := out.with_name("header.gguf")).open("wb") as file:
        file.write(layouts[-1][""].head)
        file.truncate(layouts[-1][""].size)
    return {name: tensor.type for name, tensor in parse_header(path).tensors.items()}


def test_the_types_that_convert_are_the_ones_that_are_run(tmp_path):
    converted = set()
    for kind in hf.CONFIG_MAPPING.keys():  # noqa: SIM118
        config = Checkpoint(
            Source("", tmp_path), "", {}, None, 0, model_config={"model_type": kind}
        )
        try:
            model_of(config)
            converted.add(kind)
        except aq.CheckpointError as error:
            assert f"of type {kind!r}" in str(error)  # noqa: PT017
    print(f"{len(converted)} of {len(hf.CONFIG_MAPPING.keys())} convert:", *sorted(converted))
    assert converted == {*FAMILIES, *WRAPPERS} & set(hf.CONFIG_MAPPING.keys())
    assert converted <= set().union(*map(types_of, NAMES), ENCODERS, UNBUILT)


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_key_that_is_left_out_has_transformers_default(kind, tmp_path):
    """A size may differ from the default, since the tensors' shapes then refuse the model."""
    needed = {"lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16}}
    needed |= {"qwen3_moe": {"norm_topk_prob": True}, "glm4_moe": {"head_dim": 128}}
    full = json.loads(hf.AutoConfig.for_model(kind, **needed.get(kind, {})).to_json_string(False))
    full |= {key: 8 for key in full if re.fullmatch(r"(num|n)_(local_|routed_)?experts", key)}
    settings, tensors = described(full, tmp_path)
    for key in full.keys() - {"intermediate_size", *needed.get(kind, ())}:
        try:
            found = described({own: full[own] for own in full.keys() - {key}}, tmp_path)
        except aq.AnyquantError:
            continue
        if [shape for _, shape in found[1]] == [shape for _, shape in tensors]:
            assert found[0] == settings, key
        assert [name for name, _ in found[1]] == [name for name, _ in tensors], key


@pytest.mark.parametrize("name", NAMES)
def test_each_type_agrees_with_transformers(name, tmp_path, out, text):
    source = write_variant(tmp_path / "model", name)
    aq.quantize_checkpoint(source, out, "fp16")
    assert_same_tokens(source, out)
    assert_agrees(source, out, text)


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_a_calibrated_mixture_runs(name, tmp_path, out, text):
    """It is scored on its own samples, as some random models magnify any other error."""
    source = write_variant(tmp_path / "model", name, intermediate_size=256)
    aq.quantize_checkpoint(source, out, "Q5_K_M", calibration=text, samples=4, seq_len=64)
    assert divergences(source, out, text).mean() < 0.2


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_mixtures_have_llama_quantizes_types(name, tmp_path, out):
    kind, _, settings = VARIANTS[name]
    sizes = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256}
    if "rope_parameters" in settings and "head_dim" not in settings:
        sizes["num_attention_heads"] = 16  # RoPE's settings are for heads of 16.
        sizes |= {"num_key_value_heads": 16} if kind == "deepseek_v3" else {}
    source, floats = write_variant(tmp_path / "model", name, **sizes), tmp_path / "floats.gguf"
    aq.quantize_checkpoint(source, floats, "bf16")
    for mixture in MIXTURES.keys() - {"q1_0"}:  # llama-quantize gives up on its narrow rows.
        theirs = llama_cpp.planned_types(floats, mixture)
        assert planned_types(floats, out, mixture) == theirs, mixture
        if mixture in ("iq2_m", "iq3_xs", "q3_k_m", "q4_k_m", "mxfp4_moe"):
            ours = planned_types(source, out, mixture)
            for own in filter(re.compile(DERIVED.get(kind, "^$")).search, theirs):
                ours[own] = theirs[own]
            assert ours == theirs, mixture
