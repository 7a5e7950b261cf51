"""A size budget without data, which needs no Torch."""

import json
import re

import ml_dtypes
import numpy as np
import pytest

import anyquant as aq
from samples import contents, weights, write_model

SHAPES = {
    "self_attn.q_proj": (128, 128),
    "self_attn.k_proj": (32, 128),
    "self_attn.v_proj": (32, 128),
}
SHAPES |= {"self_attn.o_proj": (128, 128), "mlp.up_proj": (192, 128), "mlp.down_proj": (128, 192)}
EMBEDDING = "model.embed_tokens.weight"


def tensors(**more):
    shapes = {
        f"model.layers.{n}.{name}.weight": shape for n in range(3) for name, shape in SHAPES.items()
    }
    shapes |= {EMBEDDING: (200, 128), "model.norm.weight": (128,), **more}
    return {
        name: weights(shape, ml_dtypes.bfloat16, seed)
        for seed, (name, shape) in enumerate(shapes.items())
    }


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sized") / "model"
    write_model(folder, tensors(), tie_word_embeddings=True)
    (folder / "tokenizer.json").write_text(json.dumps({"padding": "x" * 9000}))
    return folder


def size_of(path):
    return sum(each.stat().st_size for each in ([path] if path.is_file() else path.rglob("*")))


def schemes_of(report):
    return {layer.name: layer for layer in report.layers}


@pytest.mark.parametrize(
    ("output", "options"),
    [
        ("out", {"format": "anyquant"}),
        ("out", {"format": "anyquant", "shard_size": 40_000}),
        ("out", {"format": "compressed-tensors"}),
        ("out", {"format": "anyquant", "scheme": "int4-asym-g32"}),
        ("out.safetensors", {}),
    ],
)
@pytest.mark.parametrize("size", [170_000, 251_234])
def test_all_the_files_fill_the_size_and_no_more(source, output, options, size, tmp_path):
    aq.quantize_checkpoint(source, tmp_path / output, size=size, **options)
    assert 0.97 * size <= size_of(tmp_path / output) <= size


def test_a_head_with_large_logits_gets_more_bits(tmp_path):
    """Pythia's last norm has gains of about 11, and its head loses more than all its layers."""
    bits = []
    for gain in (1, 30):
        values = tensors(**{"lm_head.weight": (200, 128)})
        head = values["lm_head.weight"]
        values["lm_head.weight"] = (0.1 * head / head.astype(np.float32).std()).astype(head.dtype)
        values["model.norm.weight"][:] = gain
        folder = write_model(tmp_path / f"model{gain}", values)
        report = aq.quantize_checkpoint(
            folder, tmp_path / f"{gain}", size=190_000, format="anyquant"
        )
        bits.append(schemes_of(report)["lm_head.weight"].bits_per_weight)
    assert bits[1] >= bits[0] + 1


def test_the_chosen_schemes_beat_one_scheme_of_the_same_size(source, tmp_path):
    even = aq.quantize_checkpoint(
        source, tmp_path / "a", "int4-g64", format="anyquant", include="embed_tokens"
    )
    chosen = aq.quantize_checkpoint(
        source, tmp_path / "b", size=size_of(tmp_path / "a"), format="anyquant"
    )
    noise = [sum(10 ** (-layer.sqnr_db / 10) for layer in each.layers) for each in (even, chosen)]
    assert noise[1] < 0.5 * noise[0]
    layers = schemes_of(chosen)
    assert (
        layers[EMBEDDING].bits_per_weight
        > layers["model.layers.0.mlp.up_proj.weight"].bits_per_weight
    )


def test_fused_layers_share_a_scheme_where_runtimes_need_it(source, tmp_path):
    report = aq.quantize_checkpoint(
        source, tmp_path / "o", size="200kB", format="compressed-tensors"
    )
    layers = schemes_of(report)
    assert len({layer.scheme for layer in report.layers}) > 1
    assert EMBEDDING not in layers
    for n in range(3):
        assert (
            len({layers[f"model.layers.{n}.self_attn.{x}_proj.weight"].scheme for x in "qkv"}) == 1
        )


def test_rules_and_ignored_tensors_are_kept(source, tmp_path):
    recipe = aq.Recipe("int4-g32", {"down_proj": "nf4"})
    report = aq.quantize_checkpoint(
        source, tmp_path / "o", recipe, size=230_000, ignore="o_proj", format="anyquant"
    )
    assert 0.97 * 230_000 <= size_of(tmp_path / "o") <= 230_000
    for name, layer in schemes_of(report).items():
        assert "o_proj" not in name
        assert layer.scheme == "nf4" if "down_proj" in name else "-g32" in layer.scheme


def test_a_dry_run_saves_a_recipe_that_gives_the_same_output(source, command, tmp_path):
    line = f"quantize {source} sized --size 0.15MB --format anyquant"
    preview = command(f"{line} --dry-run --save-recipe chosen.toml")
    assert preview.code == 0
    assert "tcq" in preview.out
    assert not (tmp_path / "sized").exists()
    assert command(line).code == 0
    assert command(f"quantize {source} again --recipe chosen.toml --format anyquant").code == 0
    assert contents(tmp_path / "sized") == contents(tmp_path / "again")
    assert "exists" in command(f"{line} --dry-run --save-recipe chosen.toml").err


def test_any_tensor_name_survives_in_the_recipe(tmp_path):
    names = ["a.weight", "x.a.weight", 'q"[0]*\\.weight', "é \x7f\n.weight", "re:b.weight"]
    aq.save(
        tmp_path / "in.safetensors",
        {name: weights((64, 64), seed=n) for n, name in enumerate(names)},
    )
    report = aq.quantize_checkpoint(
        tmp_path / "in.safetensors", tmp_path / "a.safetensors", size=14_000
    )
    (tmp_path / "r.toml").write_text(report.recipe, encoding="utf-8")
    aq.quantize_checkpoint(
        tmp_path / "in.safetensors", tmp_path / "b.safetensors", tmp_path / "r.toml"
    )
    assert (tmp_path / "a.safetensors").read_bytes() == (tmp_path / "b.safetensors").read_bytes()


def test_odd_widths_get_schemes_that_fit(tmp_path):
    shapes = {
        "a.weight": (40, 75),
        "b.weight": (300, 1),
        "c.weight": (64, 64),
    }
    aq.save(tmp_path / "in.safetensors", {name: weights(shape) for name, shape in shapes.items()})
    aq.quantize_checkpoint(tmp_path / "in.safetensors", tmp_path / "o.safetensors", size=6_000)
    assert size_of(tmp_path / "o.safetensors") <= 6_000
    assert isinstance(aq.load(tmp_path / "o.safetensors")["b.weight"], np.ndarray)


def test_an_impossible_size_is_refused_with_the_smallest_that_works(source, tmp_path):
    with pytest.raises(aq.OptionError, match="needs --size") as refusal:
        aq.quantize_checkpoint(source, tmp_path / "o", size="10kB")
    least = str(refusal.value).split()[-1]
    assert not list(tmp_path.iterdir())
    aq.quantize_checkpoint(source, tmp_path / "o", size=least)
    assert 0.99 * int(least[:-1]) <= size_of(tmp_path / "o") <= int(least[:-1])


def test_a_size_above_the_source_leaves_nearly_everything_as_it_is(source, tmp_path):
    report = aq.quantize_checkpoint(source, tmp_path / "o", size="1GB", format="anyquant")
    assert len(report.layers) == 1
    assert any("as no scheme with less error fits" in notice for notice in report.notices)


@pytest.mark.parametrize(
    ("size", "format"), [(180_000, "anyquant"), (300_000, "compressed-tensors")]
)
def test_the_usual_format_gives_way_if_its_floats_would_waste_the_size(
    source, size, format, tmp_path
):
    assert aq.quantize_checkpoint(source, tmp_path / "o", size=size, dry_run=True).format == format


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--size big", "a size is written as"),
        ("--size 0", "size must be"),
        ("--size 1MB --bits 4", "two budgets"),
        ("--size 1MB --scheme nf4 --format anyquant", "plain integer schemes"),
        ("--save-recipe r.toml", "give a size"),
    ],
)
def test_bad_requests_are_refused(refusal, flags, message):
    assert message in refusal(f"quantize model out {flags}")


def test_the_summary_points_out_large_floats_with_an_option_that_works(command, tmp_path):
    write_model(tmp_path / "large", tensors(**{EMBEDDING: (1000, 128)}), tie_word_embeddings=True)
    printed = command("quantize large a --scheme int4-g32").out
    (line,) = (x for x in printed.splitlines() if x.startswith("Floats take"))
    assert EMBEDDING in line
    flags = line.partition(").")[2].removesuffix(" quantizes it too.")
    assert "Floats take" not in command(f"quantize large b {flags}").out
    assert size_of(tmp_path / "b") < 0.75 * size_of(tmp_path / "a")


def test_the_suggested_size_leaves_room_for_a_large_tokenizer(command, tmp_path):
    write_model(tmp_path / "large", tensors(**{EMBEDDING: (1000, 128)}), tie_word_embeddings=True)
    (tmp_path / "large" / "tokenizer.json").write_text(json.dumps({"padding": "x" * 10**6}))
    flags = re.search(
        r"(--size .*) quantizes it", command("quantize large a --scheme int4-g32").out
    )
    assert "Floats take" not in command(f"quantize large b {flags[1]}").out
    assert size_of(tmp_path / "b") < size_of(tmp_path / "a")
