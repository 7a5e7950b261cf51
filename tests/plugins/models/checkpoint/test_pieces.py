"""Large tensors go through in runs of rows, and come out as if they had not."""

import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import save_file

import anyquant as aq
from anyquant_plugins.models.checkpoint.compute import data_free, pipeline
from anyquant_plugins.models.checkpoint.sources import pieces
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from samples import assert_same_bits, assert_same_tensor, contents, weights, write_model


@pytest.fixture
def small_pieces(monkeypatch):
    def shrink():
        monkeypatch.setattr(pieces, "PIECE", 100)
        monkeypatch.setattr(data_free, "WHOLE", 1000)

    return shrink


def steps_of(source, output, scheme, **options):
    steps = []
    report = aq.quantize_checkpoint(
        source, output, scheme, progress=lambda name, *_: steps.append(name), **options
    )
    return report, steps


@pytest.mark.parametrize(
    ("format", "scheme", "method"),
    [
        *(
            (format, scheme, method)
            for format in ("compressed-tensors", "anyquant")
            for scheme, method in [
                ("int4-g32", "mse"),
                ("int3-asym-g32", "minmax"),
                ("uint4-row", "minmax"),
                ("int5-asym-3x32", "minmax"),
                ("fp8_e4m3", "minmax"),
                ("int8-asym", "minmax"),
                ("mxfp4", "minmax"),
                ("nvfp4", "mse"),
            ]
        ),
        ("anyquant", "nf4_dq", "minmax"),
        ("anyquant", "q4_1", "minmax"),
        ("anyquant", "int8-ch1", "minmax"),
        ("anyquant", "int4-asym-g32", "hqq"),
        ("anyquant", "fp16", None),
    ],
)
def test_pieces_give_the_bytes_of_whole_tensors(tmp_path, small_pieces, format, scheme, method):
    tensors = {f"a.{x}_proj.weight": weights((203, 64), seed=ord(x)) for x in "qko"}
    tensors |= {"norm.weight": weights((999,)), "a.table": weights((3, 50, 7))}
    if scheme != "int8-ch1":  # A stack with a scale for each index of one axis is held whole.
        tensors["a.experts.up"] = weights((3, 96, 64))
    model, options = write_model(tmp_path / "m", tensors), {"format": format, "method": method}
    whole, _ = steps_of(model, tmp_path / "whole", scheme, **options)
    aq.dequantize_checkpoint(tmp_path / "whole", tmp_path / "whole floats")
    small_pieces()
    cut, steps = steps_of(model, tmp_path / "cut", scheme, **options)
    aq.dequantize_checkpoint(tmp_path / "cut", tmp_path / "cut floats")
    assert all(steps.count(name) > 1 for name in tensors)
    assert contents(tmp_path / "cut") == contents(tmp_path / "whole")
    assert contents(tmp_path / "cut floats") == contents(tmp_path / "whole floats")
    assert cut.layers[0].sqnr_db == pytest.approx(whole.layers[0].sqnr_db, abs=1e-3)


@pytest.mark.parametrize("scheme", ["int4-g16", "int8", "int8-ch0", "int8-4x4", "int8-5x4"])
@pytest.mark.parametrize("shape", [(4000,), (3, 50, 20), (2, 3, 32, 9)])
def test_any_rank(tmp_path, small_pieces, scheme, shape):
    x = weights(shape)
    save_file({"w": x}, source := tmp_path / "in.safetensors")
    small_pieces()
    aq.quantize_checkpoint(
        source, output := tmp_path / "out.safetensors", scheme, method="minmax", include="w"
    )
    assert_same_tensor(aq.load(output)["w"], q := aq.quantize(x, scheme))
    aq.dequantize_checkpoint(output, tmp_path / "plain.safetensors")
    assert_same_bits(aq.load(tmp_path / "plain.safetensors")["w"], q.dequantize())


def test_one_scale_for_a_large_tensor_comes_from_an_observer(tmp_path, small_pieces):
    x = weights((200, 64))
    save_file({"w": x}, source := tmp_path / "in.safetensors")
    small_pieces()
    report, steps = steps_of(source, output := tmp_path / "out.safetensors", "int4")
    params = aq.observer("mse", "int4").update(x).params()
    assert_same_tensor(aq.load(output)["w"], aq.quantize(x, "int4", params=params))
    assert len(steps) > 1
    assert "from the mse observer" in report.notices[0]


def test_a_tensor_that_cannot_be_cut_is_named(tmp_path, small_pieces):
    save_file({"w": weights((200, 64))}, source := tmp_path / "in.safetensors")
    small_pieces()
    report, steps = steps_of(source, tmp_path / "out.safetensors", "int4-ch1")
    assert steps == ["w"]
    assert "held whole" in report.notices[0]


def test_an_error_says_where_its_piece_starts(tmp_path, small_pieces):
    x = weights((200, 64))
    x[70, 3] = np.nan
    save_file({"w": x}, source := tmp_path / "in.safetensors")
    small_pieces()
    with pytest.raises(aq.NonFiniteError, match=r"^w, counting from row 64: .*\(6, 3\)"):
        aq.quantize_checkpoint(source, tmp_path / "out.safetensors", "int4-g32")


@pytest.mark.parametrize("scheme", ["int4-g32", "int8", "nvfp4"])
def test_memory_does_not_follow_the_tensor(tmp_path, monkeypatch, scheme):
    x = np.tile(weights((64, 512)), (256, 1))
    save_file({"w": x, "embed": x}, source := tmp_path / "in.safetensors")
    aq.quantize(x[:8], scheme).dequantize()  # loads the kernels
    for module, name in ((pieces, "PIECE"), (data_free, "WHOLE"), (pipeline, "_IN_FLIGHT")):
        monkeypatch.setattr(module, name, 2**17)
    for _ in ("warm", "measured"):
        tracemalloc.start()
        aq.quantize_checkpoint(
            source, tmp_path / "o.safetensors", scheme, force=True, method="minmax"
        )
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < x.nbytes / 8


def test_rows_beyond_two_to_the_31_values_are_found(tmp_path):
    """The file is sparse; the benchmark quantizes such a tensor from end to end."""
    shape, path = (2**21 + 1, 1024), tmp_path / "in.safetensors"
    header = f'{{"w":{{"dtype":"U8","shape":{list(shape)},"data_offsets":[0,{2**31 + 1024}]}}}}'
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode())
        file.seek(2**31, 1)
        file.write(bytes(range(256)) * 4)
    checkpoint = open_checkpoint(path)
    last = pieces.cut(checkpoint, "w")[-1]
    assert checkpoint.read_rows("w", last).tobytes() == bytes(range(256)) * 4
