"""Naming a runtime picks the format, limits the schemes, and refuses what would not load."""

import json

import pytest

import anyquant as aq
import anyquant.extend as ax
from samples import weights, write_model

LAYERS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.down_proj")
EMBEDDING, SIZE = "model.embed_tokens.weight", 165_000


@pytest.fixture
def llama(tmp_path):
    names = [f"model.layers.{n}.{layer}.weight" for n in range(3) for layer in LAYERS]
    tensors = {name: weights((128, 128), seed=seed) for seed, name in enumerate(names)}
    tensors[EMBEDDING] = weights((32, 128))
    return write_model(tmp_path / "llama", tensors, model_type="llama", tie_word_embeddings=True)


def schemes_of(report):
    return {aq.get_scheme(layer.scheme.split()[0]) for layer in report.layers}


def widths_of(report):
    return {scheme.element.bits for scheme in schemes_of(report)}


@pytest.mark.parametrize(
    ("runtime", "format"),
    [("transformers", "compressed-tensors"), ("vLLM", "compressed-tensors"), ("anyquant",) * 2],
)
def test_a_runtime_picks_the_format(llama, tmp_path, runtime, format):
    assert aq.quantize_checkpoint(llama, tmp_path / "out", runtime=runtime).format == format


@pytest.mark.parametrize("scheme", [None, "int4-g32"])
def test_a_size_for_vllm_has_only_the_widths_of_marlin(llama, tmp_path, scheme):
    free, limited = (
        aq.quantize_checkpoint(llama, tmp_path / name, scheme, size=SIZE, runtime=name)
        for name in ("transformers", "vllm")
    )
    assert widths_of(free) - {4, 8}
    assert widths_of(limited) == {4, 8}
    assert sum(path.stat().st_size for path in (tmp_path / "vllm").iterdir()) <= SIZE
    assert not any("vLLM" in notice for notice in limited.notices)


def test_a_size_for_anyquant_has_only_the_fast_trellis(llama, tmp_path):
    options = {"size": 100_000, "dry_run": True, "runtime": "anyquant"}
    schemes = schemes_of(aq.quantize_checkpoint(llama, tmp_path / "out", **options))
    assert {scheme.codec.name[:-1] for scheme in schemes if scheme.codec} == {"tcq"}


@pytest.fixture
def encoder(tmp_path):
    names = [f"encoder.layer.{n}.output.dense.weight" for n in range(6)]
    tensors = {name: weights((128, 128), seed=seed) for seed, name in enumerate(names)}
    tensors["embeddings.word_embeddings.weight"] = weights((32, 128))
    return write_model(tmp_path / "bert", tensors, model_type="bert", architectures=["BertModel"])


@pytest.mark.parametrize(("runtime", "is_kept"), [("transformers", False), ("vllm", True)])
def test_the_default_keeps_an_embedding_that_vllm_may_not_load(encoder, tmp_path, runtime, is_kept):
    report = aq.quantize_checkpoint(encoder, tmp_path / "out", runtime=runtime)
    assert ("embeddings.word_embeddings.weight" in report.skipped) == is_kept


def test_a_model_that_loads_only_with_one_scheme_gets_one(encoder, tmp_path):
    (encoder / "modules.json").write_text("[]")  # This marks a sentence-transformers model.
    aq.quantize_checkpoint(encoder, tmp_path / "out", size=90_000, runtime="transformers")
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert len(config["quantization_config"]["config_groups"]) == 1


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("out --runtime vlm", "unknown runtime 'vlm'"),
        ("out --runtime torch-libraries", "unknown runtime"),
        ("out --runtime vllm --format anyquant", "vllm loads the compressed-tensors format"),
        ("out.safetensors --runtime transformers", "loads a folder"),
        ("out --runtime vllm --scheme int8", "vLLM cannot load int8 "),
        ("out --runtime vllm --scheme nf4", "compressed-tensors"),
        ("out --runtime transformers --scheme int4-g32-h32", "ignores the rotation"),
        ("out --runtime vllm --bits 3.5 --calibration self", "at least 4 bits"),
        ("out --runtime vllm --bits 5 --scheme int4-g16 --calibration self", "no fast kernel"),
        *(
            pytest.param(*case, marks=pytest.mark.needs(library))
            for library, *case in [
                ("gguf", "out --runtime llama.cpp", "must end in .gguf"),
                ("gguf", "out.gguf --runtime anyquant", "asks for gguf"),
                ("onnx", "out --runtime onnxruntime", "must end in .onnx"),
            ]
        ),
    ],
)
def test_a_contradiction_is_refused_before_the_source_is_opened(refusal, line, words):
    assert words in refusal(f"quantize ./absent {line}")


def test_a_plan_that_the_runtime_would_not_load_is_refused(llama, tmp_path):
    options = {"scheme": "int4-g32", "ignore": "k_proj"}
    with pytest.raises(aq.CheckpointError, match="vLLM fuses"):
        aq.quantize_checkpoint(llama, tmp_path / "out", runtime="vllm", **options)
    assert not (tmp_path / "out").exists()
    assert aq.quantize_checkpoint(llama, tmp_path / "out", runtime="transformers", **options).layers


@pytest.mark.parametrize("runtime", ["transformers", "vllm"])
def test_a_model_of_another_library_is_refused(refusal, runtime):
    assert "no model_type" in refusal(f"quantize model out --runtime {runtime}")


def test_a_plugin_adds_a_runtime(llama, tmp_path):
    class Engine(ax.Runtime):
        format = "anyquant"

        def runs_fast(self, scheme, role, activations):
            return not scheme.has_runs and scheme.element.bits in (3, 8)

    class Plugin:
        @aq.hookimpl
        def anyquant_runtimes(self, register):
            register("engine", Engine)

    with ax.use_plugin(Plugin(), "engine"):
        report = aq.quantize_checkpoint(llama, tmp_path / "out", size=SIZE, runtime="engine")
    assert (report.format, widths_of(report)) == ("anyquant", {3, 8})


@pytest.mark.needs("torch", "transformers")
@pytest.mark.parametrize("budget", [{"bits": 6.5}, {"max_loss": 0.005}], ids=str)
def test_a_calibrated_budget_for_vllm_has_only_the_widths_of_marlin(tmp_path, budget):
    from tiny_models import write_language_model, write_text

    source, text = write_language_model(tmp_path / "model"), write_text(tmp_path / "text.txt")
    options = {"calibration": text, "samples": 8, "seq_len": 16, **budget}
    report = aq.quantize_checkpoint(source, tmp_path / "out", runtime="vllm", **options)
    assert widths_of(report) == {4, 8}
