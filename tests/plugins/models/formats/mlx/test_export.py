"""Writing and reading MLX folders, which needs no MLX."""

import json

import numpy as np
import pytest

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources import pieces
from other_tools import altered, floats, stored_arrays
from pieces import assert_rows_match
from samples import contents, model_tensors, weights, write_model

DOWN = "model.layers.0.mlp.down_proj"
EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model", model_type="llama")


def settings(folder):
    return json.loads((folder / "config.json").read_text())["quantization"]


def write_experts(folder, count=3, **config):
    tensors = {
        f"{EXPERTS}.{expert}.{name}_proj.weight": weights((96, 64)) * (expert + 1)
        for expert in range(count)
        for name in ("gate", "up", "down")
    }
    return write_model(folder, tensors, **{"model_type": "qwen3_moe"} | config)


def test_the_default_has_eight_bits_and_real_offsets(model, tmp_path):
    report = aq.quantize_checkpoint(model, tmp_path / "out", runtime="mlx")
    assert settings(tmp_path / "out") == {"group_size": 64, "bits": 8, "mode": "affine"}
    assert "from mlx_lm import load" in report.loading_code
    assert (report.packed_loading_code, report.warning) == (None, None)
    tensors = aq.load(tmp_path / "out")
    assert tensors["model.embed_tokens.weight"].scheme.has_offset
    q = tensors[f"{DOWN}.weight"]
    assert np.abs(q.offset / q.scale - np.round(q.offset / q.scale)).mean() > 0.1
    assert_rows_match(tmp_path / "out")


def test_tables_get_eight_bits_unless_they_are_named(model, tmp_path):
    aq.quantize_checkpoint(model, tmp_path / "out", "int3-g32", format="mlx", ignore="lm_head")
    assert settings(tmp_path / "out")["model.embed_tokens"]["bits"] == 8
    assert "lm_head.scales" not in stored_arrays(tmp_path / "out")
    aq.quantize_checkpoint(
        model, tmp_path / "all", "int3-g32", format="mlx", include="embed_tokens"
    )
    assert "model.embed_tokens" not in settings(tmp_path / "all")


def test_groups_shrink_to_fit_and_other_widths_stay_float(tmp_path):
    shapes = {"a.weight": (8, 96), "b.weight": (8, 40), "c.weight": (8, 128)}
    source = write_model(
        tmp_path / "m", {n: weights(x) for n, x in shapes.items()}, model_type="llama"
    )
    report = aq.quantize_checkpoint(source, tmp_path / "out", "int4-g128", format="mlx")
    tensors = aq.load(tmp_path / "out")
    assert [tensors[name].scheme.block for name in ("a.weight", "c.weight")] == [(32,), (128,)]
    assert "not a multiple of 32" in report.skipped["b.weight"]
    assert any("groups of a.weight are smaller" in notice for notice in report.notices)


def test_an_outlying_weight_is_kept_closely(tmp_path):
    tensors = model_tensors()
    tensors[f"{DOWN}.weight"][3, 5] = 12 * tensors[f"{DOWN}.weight"].astype("f4").std()
    source = write_model(tmp_path / "m", tensors, model_type="llama")
    aq.quantize_checkpoint(source, tmp_path / "out", "int3-g64", format="mlx")
    q, x = aq.load(tmp_path / "out")[f"{DOWN}.weight"], tensors[f"{DOWN}.weight"].astype("f4")
    errors = [abs(floats(own) - x)[:, 5] for own in (q, aq.quantize(x, q.scheme, method="mse"))]
    assert (errors[0] ** 2).sum() < (errors[1] ** 2).sum() / 3


@pytest.mark.parametrize("shard_size", [4_000, 10**9])
def test_experts_are_stacked_in_any_pieces_and_shards(shard_size, tmp_path, monkeypatch):
    source, options = write_experts(tmp_path / "m"), {"format": "mlx", "shard_size": shard_size}
    aq.quantize_checkpoint(source, tmp_path / "whole", "int5-g32", **options)
    stacked = stored_arrays(tmp_path / "whole")
    assert stacked["model.layers.0.mlp.switch_mlp.up_proj.weight"].shape == (3, 96, 10)
    tensors = aq.load(tmp_path / "whole")
    assert all(aq.error(x, tensors[name]).sqnr_db > 22 for name, x in aq.load(source).items())
    monkeypatch.setattr(pieces, "PIECE", 1024)
    aq.quantize_checkpoint(source, tmp_path / "pieces", "int5-g32", **options)
    assert contents(tmp_path / "pieces") == contents(tmp_path / "whole")
    assert_rows_match(tmp_path / "whole")


@pytest.mark.parametrize(
    ("options", "config", "cause"),
    [
        ({"scheme": "int7-g64"}, {}, "MLX holds"),
        ({"scheme": "int4-row"}, {}, "MLX holds"),
        ({"scheme": "nf4"}, {}, "MLX holds"),
        ({"activations": "int8-row"}, {}, "only weights"),
        ({"ignore": "experts.1"}, {}, "need one scheme"),
        ({}, {"model_type": "new"}, "does not know how mlx-lm stores"),
    ],
)
def test_what_mlx_cannot_load_is_refused(options, config, cause, tmp_path):
    source = write_experts(tmp_path / "m", **config)
    with pytest.raises(aq.AnyquantError, match=cause):
        aq.quantize_checkpoint(source, tmp_path / "out", format="mlx", **options)


def test_a_missing_expert_is_refused(tmp_path):
    tensors = aq.load(write_experts(tmp_path / "all"))
    del tensors[f"{EXPERTS}.1.up_proj.weight"]
    source = write_model(tmp_path / "m", tensors, model_type="qwen3_moe")
    with pytest.raises(aq.CheckpointError, match="some of those are missing"):
        aq.quantize_checkpoint(source, tmp_path / "out", format="mlx")


@pytest.mark.parametrize(
    ("arrays", "changes", "cause"),
    [
        ({"biases": None}, {}, "biases is missing"),
        ({"scales": None}, {}, "scales is missing"),
        ({"global_scale": np.ones(1, "f4")}, {}, "global_scale"),
        ({}, {"bits": 4}, "the config implies"),
        ({}, {"mode": "other"}, "the mode 'other'"),
    ],
)
def test_an_inconsistent_folder_is_named(model, arrays, changes, cause, tmp_path):
    aq.quantize_checkpoint(model, tmp_path / "out", format="mlx")
    arrays = {f"{DOWN}.{name}": array for name, array in arrays.items()}
    with pytest.raises(aq.FileFormatError, match=f"damaged.*{cause}"):
        aq.load(altered(tmp_path / "out", tmp_path / "damaged", arrays, **changes))
