"""A merged adapter is the model that peft's ``merge_and_unload`` gives."""

import json
import shutil
from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from samples import contents
from tiny_models import WORDS, load_float32, write_language_model, write_text

pytestmark = [
    pytest.mark.needs("torch", "transformers", "peft"),
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
]

TIED = {"tie_word_embeddings": True}
EVERYTHING = ["embed_tokens", "q_proj", "down_proj", "lm_head"]
TOKENS = torch.tensor([[5, 9, 30, 7, 11]])


def train(base, folder, auto=hf.AutoModelForCausalLM, tokens=None, save=None, **options):
    """Save an adapter whose trainable parameters are random, and return its folder."""
    torch.manual_seed(1)
    model = auto.from_pretrained(base, dtype=torch.float32)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, **save or {})
    return folder


def merged_by_peft(base, adapter, auto=hf.AutoModelForCausalLM, tokens=None, dtype=torch.float32):
    model = auto.from_pretrained(base, dtype=dtype)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    return peft.PeftModel.from_pretrained(model, adapter).merge_and_unload()


def merged_by_us(base, adapter, folder, auto=hf.AutoModelForCausalLM):
    """Write the merged tensors as they are, and let transformers load them."""
    checkpoint = open_checkpoint(base, adapter=adapter)
    checkpoint.source.copy_side_files(folder)
    tensors = {name: checkpoint.read(name) for name in checkpoint.tensors}
    assert {name: (x.shape, x.dtype.name) for name, x in tensors.items()} == {
        name: (info.shape, info.dtype) for name, info in checkpoint.tensors.items()
    }
    aq.save(folder / "model.safetensors", tensors)
    model, found = auto.from_pretrained(folder, output_loading_info=True)
    assert not found["missing_keys"]
    return model


def assert_merges_as_peft(base, auto=hf.AutoModelForCausalLM, tokens=None, **options):
    adapter = train(base, base.with_name("adapter"), auto, tokens, **options)
    ours = merged_by_us(base, adapter, base.with_name("merged"), auto).state_dict()
    theirs = merged_by_peft(base, adapter, auto, tokens).state_dict()
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)
    before = auto.from_pretrained(base).state_dict()
    assert any(not torch.equal(ours[name], before[name]) for name in before)


def write_float32(folder, kind="llama", auto=hf.AutoModelForCausalLM, **config):
    write_language_model(folder, kind, auto, **config)
    auto.from_pretrained(folder, dtype=torch.float32).save_pretrained(folder)
    return folder


@pytest.fixture
def base(tmp_path):
    return write_language_model(tmp_path / "base")


@pytest.fixture
def adapter(base):
    return train(base, base.with_name("adapter"), target_modules="all-linear")


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({}, {}),
        ({}, {"target_modules": "all-linear", "use_rslora": True}),
        (
            {},
            {
                "target_modules": "all-linear",
                "rank_pattern": {r"^model\.layers\.0\.mlp\.up_proj": 3, "q_proj": 2},
                "alpha_pattern": {r"1\.self_attn\.[qk]_proj": 20, "q_proj": 1},
            },
        ),
        ({}, {"target_modules": EVERYTHING}),
        ({}, {"target_modules": EVERYTHING, "use_dora": True}),
        ({}, {"target_modules": EVERYTHING, "save": {"safe_serialization": False}}),
        ({}, {"modules_to_save": ["lm_head", "norm", "layers.1.mlp"]}),
        ({}, {"tokens": 70}),
        ({}, {"tokens": 70, "modules_to_save": ["embed_tokens", "lm_head"]}),
        ({}, {"tokens": 70, "target_modules": EVERYTHING}),
        ({}, {"init_lora_weights": "mica"}),
        ({"attention_bias": True}, {"bias": "all"}),
        ({"attention_bias": True}, {"bias": "lora_only"}),
        ({"attention_bias": True}, {"lora_bias": True}),
        (TIED, {"modules_to_save": ["lm_head"]}),
        (TIED, {"modules_to_save": ["embed_tokens"]}),
        (TIED, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (TIED, {"tokens": 70}),
        (TIED, {"tokens": 70, "modules_to_save": ["lm_head"]}),
    ],
    ids=str,
)
def test_every_option_merges_as_in_peft(tmp_path, config, options):
    assert_merges_as_peft(write_float32(tmp_path / "base", **config), **options)


def assert_computes_as_unmerged(base, tokens=None, **options):
    """peft's merge adds the update of a tied weight to both, so the trained model is the check."""
    adapter = train(base, base.with_name("adapter"), tokens=tokens, **options)
    model = hf.AutoModelForCausalLM.from_pretrained(base)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    trained = peft.PeftModel.from_pretrained(model, adapter)
    ours = merged_by_us(base, adapter, base.with_name("merged"))
    torch.testing.assert_close(ours(TOKENS).logits, trained(TOKENS).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": EVERYTHING},
        {"target_modules": EVERYTHING, "use_dora": True},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head"], "target_modules": ["embed_tokens"]},
        {"tokens": 60, "target_modules": EVERYTHING},
    ],
    ids=str,
)
def test_lora_on_a_tied_weight_gives_the_model_that_was_trained(tmp_path, options):
    assert_computes_as_unmerged(write_float32(tmp_path / "base", **TIED), **options)


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("has_prefix", [False, True])
def test_conv1d_layers_merge_with_or_without_the_models_prefix(tmp_path, has_prefix, use_dora):
    base = write_float32(tmp_path / "base", "gpt2")
    if not has_prefix:
        tensors = load_file(base / "model.safetensors")
        bare = {name.removeprefix("transformer."): value for name, value in tensors.items()}
        save_file(bare, base / "model.safetensors")
    targets = ["c_attn", "c_proj", "wte", "lm_head"]
    assert_computes_as_unmerged(base, target_modules=targets, use_dora=use_dora, bias="all")


def test_an_adapter_of_the_bare_model_merges_into_one_with_a_head(tmp_path):
    assert_merges_as_peft(write_float32(tmp_path / "base"), hf.AutoModel)


def test_a_classifiers_head_is_replaced(tmp_path):
    auto = hf.AutoModelForSequenceClassification
    assert_merges_as_peft(write_float32(tmp_path / "base", "bert", auto), auto, task_type="SEQ_CLS")


def test_an_encoder_decoder_merges(tmp_path):
    auto, sizes = hf.AutoModelForSeq2SeqLM, {"d_ff": 64, "d_kv": 16, "num_decoder_layers": 2}
    base = write_float32(tmp_path / "base", "t5", auto, **sizes)
    assert_merges_as_peft(base, auto, target_modules=["q", "wi"])
    with pytest.raises(aq.CheckpointError, match=r"it unties .* in an encoder-decoder model"):
        open_checkpoint(train(base, tmp_path / "tied", auto, target_modules=["lm_head"]))


@pytest.mark.parametrize("use_dora", [False, True])
def test_convolutions_merge(tmp_path, use_dora):
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    hf.AutoModel.from_config(config).save_pretrained(tmp_path / "base")
    options = {"target_modules": ["convolution"], "use_dora": use_dora}
    assert_merges_as_peft(tmp_path / "base", hf.AutoModel, **options)
    checkpoint = open_checkpoint(tmp_path / "adapter")
    name = "embedder.embedder.convolution.weight"
    rows = checkpoint.read(name).reshape(-1, 7)
    np.testing.assert_array_equal(checkpoint.read_rows(name, range(32, 96)), rows[32:96])


VISION = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}


@pytest.mark.parametrize("kind", ["vit", "dinov2", "llava"])
def test_modules_that_transformers_renames_merge(tmp_path, kind):
    sizes = VISION | {"patch_size": 8, "intermediate_size": 64}
    auto, config = hf.AutoModelForImageClassification, sizes
    if kind == "llava":
        auto = hf.AutoModelForImageTextToText
        config = {
            "vision_config": sizes | {"model_type": "clip_vision_model"},
            "text_config": VISION | {"model_type": "llama", "vocab_size": 64},
        }
    auto.from_config(hf.AutoConfig.for_model(kind, **config)).save_pretrained(tmp_path / "base")
    assert_merges_as_peft(tmp_path / "base", auto, target_modules="all-linear", bias="all")


def test_a_tensor_that_transformers_splits_is_refused(tmp_path):
    base = write_float32(tmp_path / "base", "nomic_bert", hf.AutoModel, pad_token_id=0)
    adapter = train(base, tmp_path / "adapter", hf.AutoModel, target_modules=["q_proj"])
    with pytest.raises(aq.CheckpointError, match=r"splits, joins or rearranges the base's .*Wqkv"):
        open_checkpoint(adapter)


class _Labelled:
    def __init__(self, auto):
        self.from_pretrained = partial(auto.from_pretrained, num_labels=3)


@pytest.mark.parametrize(
    ("kind", "config", "task"),
    [
        ("llama", {}, "SEQ_CLS"),
        ("llama", TIED, "SEQ_CLS"),
        ("gpt2", TIED, "SEQ_CLS"),
        ("llama", {}, "TOKEN_CLS"),
        ("roberta", {"pad_token_id": 0}, "SEQ_CLS"),
        ("distilbert", {}, "SEQ_CLS"),
        ("bert", {}, "TOKEN_CLS"),
    ],
)
def test_a_language_model_gets_the_head_of_a_classifier(tmp_path, kind, config, task):
    language = hf.AutoModelForMaskedLM if "bert" in kind else hf.AutoModelForCausalLM
    base = write_float32(tmp_path / "base", kind, language, **config)
    auto = getattr(hf, f"AutoModelFor{'Sequence' if task == 'SEQ_CLS' else 'Token'}Classification")
    targets = {"target_modules": ["q_lin"]} if kind == "distilbert" else {}
    adapter = train(base, tmp_path / "adapter", _Labelled(auto), task_type=task, **targets)
    ours = merged_by_us(base, adapter, tmp_path / "merged", auto)
    theirs = merged_by_peft(base, adapter, _Labelled(auto))
    assert ours.config.architectures == [type(theirs).__name__]
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-5, atol=1e-6)
    aq.quantize_checkpoint(adapter, tmp_path / "out", "int8-row", method="minmax")
    logits, expected = aq.load_pretrained(tmp_path / "out")(TOKENS).logits, theirs(TOKENS).logits
    assert (logits - expected).norm() < 0.05 * expected.norm()


def test_a_head_on_a_pooler_that_was_not_saved_is_refused(tmp_path):
    base = write_float32(tmp_path / "base", "bert", hf.AutoModelForMaskedLM)
    auto = hf.AutoModelForSequenceClassification
    with pytest.raises(aq.CheckpointError, match="trained on a random pooler"):
        open_checkpoint(train(base, tmp_path / "adapter", auto, task_type="SEQ_CLS"))


def test_a_bfloat16_base_is_rounded_as_in_peft(base, adapter, tmp_path):
    ours = merged_by_us(base, adapter, tmp_path / "merged").state_dict()
    theirs = merged_by_peft(base, adapter, dtype=torch.bfloat16).state_dict()
    torch.testing.assert_close(ours, theirs, rtol=2**-7, atol=1e-7)
    assert sum(int((ours[name] != theirs[name]).sum()) for name in ours) <= 2


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        ({}, {"layer_replication": [[0, 2], [1, 2]]}, "'layer_replication' is not merged"),
        ({}, {"trainable_token_indices": [3]}, "'trainable_token_indices' is not merged"),
        ({}, {"init_lora_weights": "pissa"}, "'pissa' means that the adapter was trained on"),
        (
            {"kind": "mixtral"},
            {"target_modules": [], "target_parameters": ["experts.down_proj"]},
            "'target_parameters' is not merged",
        ),
    ],
)
def test_options_that_are_not_merged_are_named(tmp_path, config, options, expected):
    base = write_float32(tmp_path / "base", **config)
    is_classifier = "task_type" in options
    auto = hf.AutoModelForSequenceClassification if is_classifier else hf.AutoModelForCausalLM
    with pytest.raises(aq.CheckpointError, match=expected):
        open_checkpoint(train(base, tmp_path / "adapter", auto, **options))


@pytest.mark.parametrize(
    "config",
    [
        peft.IA3Config(),
        peft.LoHaConfig(target_modules=["q_proj"]),
        peft.AdaLoraConfig(total_step=1),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_other_kinds_are_named(base, tmp_path, config):
    peft.get_peft_model(load_float32(base), config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(aq.CheckpointError, match=f"kind '{config.peft_type.value}' is not merged"):
        aq.quantize_checkpoint(base, tmp_path / "out", adapter=tmp_path / "adapter")


def test_the_output_of_a_resized_model_has_the_adapters_tokenizer(tmp_path):
    base = write_language_model(tmp_path / "base", **TIED)
    tokens = len(WORDS) + 1
    adapter = train(base, tmp_path / "adapter", tokens=tokens, modules_to_save=["lm_head"])
    tokenizer = hf.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<new>"])
    tokenizer.chat_template = "tuned"
    tokenizer.save_pretrained(adapter, save_jinja_files=False)
    report = aq.quantize_checkpoint(adapter, tmp_path / "out", "int8-row")
    assert "resizes the vocabulary from 64 to 65" in " ".join(report.notices)
    loaded = hf.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (loaded.encode("<new>"), loaded.chat_template) == ([64], "tuned")
    expected = merged_by_peft(base, adapter, tokens=tokens)(TOKENS).logits
    found = load_float32(tmp_path / "out")(TOKENS).logits
    assert (found - expected).norm() < 0.05 * expected.norm()


def test_calibration_runs_the_merged_model(tmp_path):
    base = write_language_model(tmp_path / "base", **TIED)
    adapter = train(base, tmp_path / "adapter", tokens=70, modules_to_save=["lm_head"])
    merged_by_us(base, adapter, tmp_path / "merged")
    options = {"calibration": write_text(tmp_path / "text.txt"), "samples": 4, "seq_len": 16}
    aq.quantize_checkpoint(adapter, tmp_path / "a", "int4-g32", **options)
    aq.quantize_checkpoint(tmp_path / "merged", tmp_path / "b", "int4-g32", **options)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


@pytest.mark.needs("gguf")
def test_gguf_holds_the_merged_weights_and_the_adapters_tokenizer(base, tmp_path):
    import gguf

    adapter = train(base, tmp_path / "adapter", tokens=70, target_modules=EVERYTHING)
    (adapter / "vocab.json").write_text(json.dumps({"a": 0, "b": 1, "ab": 2}))
    (adapter / "merges.txt").write_text("a b\n")
    (adapter / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    merged = shutil.move(tmp_path / "base", tmp_path / "original")
    merged_by_us(merged, adapter, base)
    aq.quantize_checkpoint(base, tmp_path / "b.gguf", "q8_0")
    aq.quantize_checkpoint(merged, tmp_path / "a.gguf", "q8_0", adapter=adapter)
    ours, expected = (gguf.GGUFReader(tmp_path / name) for name in ("a.gguf", "b.gguf"))
    assert [t.data.tobytes() for t in ours.tensors] == [t.data.tobytes() for t in expected.tensors]
    tokens = ours.fields["tokenizer.ggml.tokens"].contents()
    assert (tokens[:3], len(tokens)) == (["a", "b", "ab"], 70)
