"""Named mixtures, importance matrices and sizes, beside llama-quantize."""

import gguf
import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import anyquant as aq
import gguf_models
import llama_cpp
from anyquant_plugins.models.formats.gguf.mixtures import MIXTURES

pytestmark = [
    pytest.mark.needs("torch", "gguf", "sentencepiece", "transformers"),
    pytest.mark.llama_cpp,
]

WIDE = {"hidden_size": 256, "intermediate_size": 256}
DEEP = {"num_hidden_layers": 17}
# llama-quantize needs an importance matrix for most of these, and is slow.
LOW = [name for name in MIXTURES if name.startswith(("iq1", "iq2", "iq3", "tq", "q1", "q2_k_s"))]
MODELS = {
    "grouped": ("llama", WIDE | DEEP | {"num_key_value_heads": 1}),
    "narrow": ("llama", DEEP | {"intermediate_size": 256, "tie_word_embeddings": True}),
    "fused": ("gpt2", WIDE | {"num_hidden_layers": 9, "n_inner": 256}),
    "experts": ("mixtral", WIDE | {"num_local_experts": 8}),
}


@pytest.fixture(scope="module", params=MODELS)
def source_and_floats(request, tmp_path_factory):
    (kind, config), folder = MODELS[request.param], tmp_path_factory.mktemp("mixtures")
    source = gguf_models.write_model(folder / "model", kind, **config)
    aq.quantize_checkpoint(source, folder / "floats.gguf", "bf16")
    return source, folder / "floats.gguf"


def squared_error(path, floats, weights=None):
    exact, total = aq.load(floats), 0.0
    for tensor in gguf.GGUFReader(path).tensors:
        if weights is None or tensor.name in weights:
            values = gguf.dequantize(tensor.data, tensor.tensor_type)
            squares = (values - np.asarray(exact[tensor.name], np.float32)) ** 2
            total += (squares * (1 if weights is None else weights[tensor.name])).sum()
    return total


def test_the_gains_of_a_norm_weight_the_next_layers(wide_model, out):
    floats, errors = out.with_name("floats.gguf"), []
    aq.quantize_checkpoint(wide_model, floats, "bf16")
    tensors = aq.load(floats)
    layers = {"blk.1.attn_q": "blk.1.attn_norm", "blk.0.ffn_up": "blk.0.ffn_norm"}
    weights = {f"{x}.weight": tensors[f"{norm}.weight"] ** 2 for x, norm in layers.items()}
    for scheme, options in {"q4_k_m": {}, "q4_k": {"importance": None}}.items():
        aq.quantize_checkpoint(wide_model, out, scheme, method="mse", force=True, **options)
        errors.append(squared_error(out, floats, weights))
    assert errors[0] < 0.98 * errors[1]


@pytest.mark.parametrize(("kind", "layer"), [("llama", "down_proj"), ("gpt2", "mlp.c_proj")])
def test_a_column_with_an_outlier_is_spared(kind, layer, tmp_path, out):
    source = gguf_models.write_model(tmp_path / "model", kind, **WIDE, n_inner=256)
    weights = load_file(path := source / "model.safetensors")
    weight = next(weights[name] for name in weights if name.endswith(f"{layer}.weight"))
    (weight.T if kind == "gpt2" else weight)[0, 7] = 1
    save_file(weights, path)
    aq.quantize_checkpoint(source, floats := tmp_path / "floats.gguf", "bf16")
    aq.quantize_checkpoint(source, out, "q3_k_s")
    exact, q = (aq.load(each)["blk.0.ffn_down.weight"] for each in (floats, out))
    errors = ((q.dequantize() - np.asarray(exact, np.float32))[1:] ** 2).mean(axis=0)
    assert errors[7] < np.median(errors) / 2


@pytest.mark.parametrize("name", [name for name in MIXTURES if name not in LOW])
def test_a_mixture_has_llama_quantizes_types(name, source_and_floats, out):
    (source, floats), theirs = source_and_floats, out.with_name("theirs.gguf")
    report = aq.quantize_checkpoint(source, out, name.upper())
    llama_cpp.run("quantize", floats, theirs, name, 1)
    assert report.scheme == name
    assert llama_cpp.tensor_types(out) == llama_cpp.tensor_types(theirs)
    assert llama_cpp.metadata(out) == llama_cpp.metadata(theirs)
    assert out.stat().st_size <= theirs.stat().st_size
    # Both weight the errors in their own ways. benchmarks/gguf_quality.py compares the KL.
    assert squared_error(out, floats) < 1.1 * squared_error(theirs, floats)


def test_a_float_gguf_gets_the_same_mixture(source_and_floats, out):
    for source, path in zip(source_and_floats, (out, out.with_name("second.gguf")), strict=True):
        aq.quantize_checkpoint(source, path, "Q3_K_M")
    assert llama_cpp.tensor_types(out) == llama_cpp.tensor_types(path)


def test_the_summary_names_the_types_that_narrow_rows_get(wide_model, out):
    notices = aq.quantize_checkpoint(wide_model, out, "q4_k_m").notices
    assert any("96" in each and "q5_0" in each and "down_proj" in each for each in notices)
    assert any("96" in each and "q8_0" in each and "down_proj" in each for each in notices)


def test_ignored_layers_stay_floats_in_a_mixture(wide_model, out):
    aq.quantize_checkpoint(wide_model, out, "q4_k_m", ignore=["v_proj", "lm_head"])
    types = llama_cpp.tensor_types(out)
    assert types["blk.1.attn_v.weight"] == types["output.weight"] == "bf16"


def test_a_mixture_is_only_for_gguf(wide_model, tmp_path):
    with pytest.raises(aq.SchemeError, match=r"q4_k_m.*gguf"):
        aq.quantize_checkpoint(wide_model, tmp_path / "out", "Q4_K_M")


def importance_matrices(floats, text):
    paths = {layout: floats.with_name(f"imatrix.{layout}") for layout in ("gguf", "dat")}
    for layout, path in paths.items():
        flags = "--no-ppl", "--output-format", layout, "-o", path
        llama_cpp.over_text("imatrix", floats, text, 64, 4, *flags)
    return paths.values()


@pytest.fixture(scope="module")
def wide_matrices(wide_model, text, tmp_path_factory):
    floats = tmp_path_factory.mktemp("imatrix") / "floats.gguf"
    aq.quantize_checkpoint(wide_model, floats, "fp16")
    return importance_matrices(floats, text)


def weights_in(matrix):
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(matrix).tensors}
    return {
        name.removesuffix(".in_sum2"): sums[:, None, :] if "_exps" in name else sums
        for name, sums in stored.items()
        if name.endswith(".in_sum2")
    }


def test_both_layouts_lower_the_weighted_error(source_and_floats, text, out):
    (source, floats), theirs = source_and_floats, out.with_name("theirs.gguf")
    newer, older = importance_matrices(floats, text)
    weights = weights_in(newer)
    llama_cpp.run("quantize", "--imatrix", newer, floats, theirs, "q3_k_m", 1)
    errors = []  # The default method gives up some squared error to spare the outliers.
    for matrix in (None, newer, older):
        aq.quantize_checkpoint(source, out, "q3_k_m", method="mse", imatrix=matrix, force=True)
        errors.append(squared_error(out, floats, weights))
    assert errors[1] == pytest.approx(errors[2], rel=1e-3)
    assert errors[1] < min(errors[0], squared_error(theirs, floats, weights))


# llama-quantize fails on rows that are too narrow for Q1_0.
@pytest.mark.parametrize("name", [name for name in LOW if name != "q1_0"])
def test_a_low_mixture_runs_and_has_less_error(name, wide_model, wide_matrices, text, out):
    (matrix, _), theirs = wide_matrices, out.with_name("theirs.gguf")
    floats = matrix.with_name("floats.gguf")
    aq.quantize_checkpoint(wide_model, out, name, imatrix=matrix)
    llama_cpp.run("quantize", "--imatrix", matrix, floats, theirs, name, 1)
    assert llama_cpp.tensor_types(out) == llama_cpp.tensor_types(theirs)
    assert out.stat().st_size <= theirs.stat().st_size
    weights = weights_in(matrix)
    assert squared_error(out, floats, weights) < squared_error(theirs, floats, weights)
    aq.dequantize_checkpoint(out, folder := out.with_name("decoded"))
    aq.quantize_checkpoint(folder, again := out.with_name("again.gguf"), "fp16")
    expected = llama_cpp.score(again, text).perplexity
    assert llama_cpp.score(out, text).perplexity == pytest.approx(expected, rel=0.05)


def test_calibration_gives_a_matrixs_types_and_less_damage(wide_model, wide_matrices, text, out):
    (matrix, _), calibrated = wide_matrices, out.with_name("calibrated.gguf")
    aq.quantize_checkpoint(wide_model, out, "iq3_xxs", imatrix=matrix)
    data = {"calibration": text, "seq_len": 64, "samples": 16}
    aq.quantize_checkpoint(wide_model, calibrated, "iq3_xxs", **data)
    assert llama_cpp.tensor_types(calibrated) == llama_cpp.tensor_types(out)
    exact, *others = (
        llama_cpp.score(path, text).log_probabilities
        for path in (matrix.with_name("floats.gguf"), calibrated, out)
    )
    ours, plain = ((np.exp(exact) * (exact - logs)).sum() for logs in others)
    assert ours < plain


def test_a_matrix_makes_the_longer_search_the_default(wide_model, wide_matrices, out):
    (matrix, _), written = wide_matrices, {}
    for method in (None, "thorough", "balanced"):
        options = {"method": method, "imatrix": matrix, "force": True}
        aq.quantize_checkpoint(wide_model, out, "q3_k_m", **options)
        written[method] = out.read_bytes()
    assert written[None] == written["thorough"] != written["balanced"]


@pytest.mark.parametrize(
    "change", [{"hidden_size": 512}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}]
)
def test_the_matrix_of_another_model_is_refused(change, wide_matrices, tmp_path, out):
    other = gguf_models.write_model(tmp_path / "other", **{"hidden_size": 256} | change)
    for matrix in wide_matrices:
        with pytest.raises(aq.CheckpointError, match="another model"):
            aq.quantize_checkpoint(other, out, "q4_k_m", imatrix=matrix)
    assert not out.exists()


def test_a_matrix_that_cannot_be_used_is_refused(wide_model, wide_matrices, text, tmp_path, out):
    for matrix in wide_matrices:
        (short := tmp_path / matrix.name).write_bytes(matrix.read_bytes()[:-2000])
        with pytest.raises(aq.FileFormatError, match=matrix.name):
            aq.quantize_checkpoint(wide_model, out, imatrix=short)
    with pytest.raises(aq.FileFormatError, match="not an importance matrix"):
        aq.quantize_checkpoint(wide_model, out, imatrix=text)
    with pytest.raises(aq.AnyquantError, match="absent"):
        aq.quantize_checkpoint(wide_model, out, imatrix=tmp_path / "absent")
    for options in ({"method": "minmax"}, {"calibration": text}, {"scheme": "fp16"}):
        with pytest.raises(aq.OptionError, match="importance"):
            aq.quantize_checkpoint(wide_model, out, imatrix=matrix, **options)
    with pytest.raises(aq.OptionError, match="for GGUF"):
        aq.quantize_checkpoint(wide_model, tmp_path / "folder", imatrix=matrix)


@pytest.mark.parametrize("source_and_floats", ["narrow", "experts"], indirect=True)
def test_a_size_is_met_by_a_file_that_runs(source_and_floats, text, out):
    source, floats = source_and_floats
    size = floats.stat().st_size * 2 // 5
    aq.quantize_checkpoint(source, out, size=size)
    assert 0.97 * size <= out.stat().st_size <= size
    expected = llama_cpp.score(floats, text).perplexity
    assert llama_cpp.score(out, text).perplexity == pytest.approx(expected, rel=0.1)


def test_a_size_without_data_spares_a_head_whose_inputs_are_uneven(text, out):
    """A few gains of GPT-2's last norm are huge, so plain rounding of its head ruins it."""
    logs = []
    for options in ({"scheme": "fp16"}, {"size": "44MB"}):
        aq.quantize_checkpoint("distilbert/distilgpt2", out, force=True, **options)
        logs.append(llama_cpp.score(out, text).log_probabilities)
    out.unlink()
    assert (np.exp(logs[0]) * (logs[0] - logs[1])).sum(-1).mean() < 0.4


def test_the_recipe_of_a_size_gives_the_same_file(wide_model, wide_matrices, tmp_path, out):
    matrix = next(iter(wide_matrices))
    report = aq.quantize_checkpoint(wide_model, out, size="600kB", imatrix=matrix)
    (recipe := tmp_path / "recipe.toml").write_text(report.recipe)
    again = tmp_path / "again.gguf"
    aq.quantize_checkpoint(wide_model, again, aq.Recipe.load(recipe), imatrix=matrix)
    assert again.read_bytes() == out.read_bytes()
