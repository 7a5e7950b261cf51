"""Files that the gguf package wrote, whole and damaged."""

import struct

import gguf
import numpy as np
import pytest

import anyquant as aq
import libggml
from anyquant_plugins.ggml.layout import BLOCK_TYPES
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from anyquant_plugins.models.cli.summaries import contents
from llama_cpp import metadata, tensor_types

pytestmark = [pytest.mark.needs("torch", "gguf"), pytest.mark.versions]

X = np.random.default_rng(0).standard_normal((64, 256), dtype=np.float32)
NAME = b"blk.0.ffn_up.weight"


def write(path, tensors, prepare=lambda writer: None, **options):
    """A tensor is an array, or a type's name and its bytes."""
    writer = gguf.GGUFWriter(path, "mamba", **options)
    writer.add_token_list(["a", "é"])
    prepare(writer)
    for name, value in tensors.items():
        kind, data = value if isinstance(value, tuple) else (None, value)
        writer.add_tensor(name, data, raw_dtype=kind and libggml.gguf_type(kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.llama_cpp
def test_every_type_decodes_as_in_ggml(tmp_path):
    names = [*BLOCK_TYPES, "bf16"]
    blocks = {name: (name, libggml.quantize(X, name, np.ones(256))) for name in names}
    path = write(tmp_path / "no-suffix", blocks | {"half": X[0].astype("f2"), "ids": np.arange(3)})
    aq.dequantize_checkpoint(path, tmp_path / "floats.safetensors")
    loaded, floats = aq.load(path), aq.load(tmp_path / "floats.safetensors")
    checkpoint = open_checkpoint(path)
    for name, (_, data) in blocks.items():
        expected = libggml.dequantize(data, name)
        whole, rows = loaded[name], checkpoint.read_rows(name, range(32, 40))
        if name != "bf16":
            assert whole.scheme == checkpoint.tensors[name].scheme == aq.get_scheme(name)
            whole, rows = whole.dequantize(), rows.dequantize()
        assert np.array_equal(whole, expected)
        assert np.array_equal(floats[name], expected)
        assert np.array_equal(rows, expected[32:40])
    assert np.array_equal(checkpoint.read_rows("half", range(32, 40)), X[0, 32:40].astype("f2"))
    assert loaded["ids"].tolist() == [0, 1, 2]


@pytest.mark.llama_cpp
@pytest.mark.parametrize("scales", [[0.25], [0.5, 2, 4, 0.125]])
def test_nvfp4_is_multiplied_by_the_scale_of_its_tensor_or_its_expert(scales, out):
    data, scales = libggml.quantize(X, "nvfp4"), np.float32(scales)
    data = data.reshape(len(scales), -1, data.shape[1])
    expected = libggml.dequantize(data, "nvfp4") * scales[:, None, None]
    write(out, {"a.weight": ("nvfp4", data), "a.scale": scales})
    ((name, q),) = aq.load(out).items()
    np.testing.assert_array_equal(q.dequantize(), expected)
    rows = open_checkpoint(out).read_rows(name, range(8, 40))
    np.testing.assert_array_equal(rows.dequantize(), expected.reshape(X.shape)[8:40])
    with pytest.raises(aq.FileFormatError, match=r"a\.scale must hold"):
        aq.load(write(out, {"a.weight": ("nvfp4", data), "a.scale": np.ones(3, "f4")}))


def test_other_types_are_listed_but_not_decoded(tmp_path, out):
    path = write(tmp_path / "q2.gguf", {"a.weight": ("q8_k", np.zeros((2, 292), "u1")), "b": X})
    listed = contents(open_checkpoint(path))["tensors"][0]
    assert (listed["scheme"], listed["shape"], listed["bytes"]) == ("q8_k", [2, 256], 584)
    for call in (aq.load, lambda path: aq.dequantize_checkpoint(path, tmp_path / "floats")):
        with pytest.raises(aq.FileFormatError, match=r"q2\.gguf.*a\.weight.*q8_k"):
            call(path)
    with pytest.raises(aq.FileFormatError, match="q8_k, which anyquant cannot decode"):
        aq.quantize_checkpoint(path, out)


def test_any_architecture_is_a_source_and_keeps_its_metadata(tmp_path, out):
    def prepare(writer):
        writer.add_custom_alignment(64)
        writer.add_file_type(gguf.LlamaFileType.ALL_F32)
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_uint64("large", 2**63)

    expected = {
        "token_embd.weight": (X, "q8_0"),
        "position_embd.weight": (X, "f32"),
        "blk.0.attn_q.weight": (X.astype("f2"), "q4_k"),
        "blk.0.ffn_up_exps.weight": (X.reshape(4, 16, 256), "q4_k"),
        "blk.0.ffn_gate_inp.weight": (X, "f32"),
        "blk.0.ssm_conv1d.weight": (X, "f32"),
        "blk.0.ssm_a": (X, "f32"),
        "blk.0.ssm_norm.weight": (X, "f32"),
        "blk.0.one_row.weight": (X[:1, :5].astype("f2"), "f16"),
    }
    path = write(tmp_path / "in.gguf", {name: x for name, (x, _) in expected.items()}, prepare)
    aq.quantize_checkpoint(path, out, "q4_k")
    assert tensor_types(out) == {name: kind for name, (_, kind) in expected.items()}
    changed = {"general.file_type": 14, "general.quantization_version": 2}
    assert metadata(out) == metadata(path) | changed
    for tensor in gguf.GGUFReader(out).tensors:
        x, kind = expected[tensor.name]
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        assert values.shape == x.shape
        assert np.abs(values - x).max() <= (0.3 if kind.startswith("q") else 0)


def patched(data, after, skip, new):
    at = data.index(after) + len(after) + skip
    return data[:at] + new + data[at + len(new) :]


def long(number):
    return struct.pack("<Q", number)


DAMAGE = {
    "is empty": lambda data: b"",
    "not a GGUF file": lambda data: b"<html>" + data,
    "Git LFS": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    "version 9": lambda data: patched(data, b"GGUF", 0, b"\x09"),
    "claims .* tensors": lambda data: patched(data, b"GGUF", 4, long(2**60)),
    "claims .* metadata": lambda data: patched(data, b"GGUF", 12, long(2**60)),
    "a name of": lambda data: patched(data, b"GGUF", 20, long(2**40)),
    "not UTF-8": lambda data: patched(data, b"general.", 0, b"\xff"),
    "unknown value type": lambda data: patched(data, b"ggml.tokens", 0, b"\x63"),
    "header claims more": lambda data: patched(data, b"ggml.tokens", 8, long(2**50)),
    "9 axes": lambda data: patched(data, NAME, 0, b"\x09"),
    "cannot have shape": lambda data: patched(data, NAME, 4, long(2**62)),
    "of type 200": lambda data: patched(data, NAME, 20, b"\xc8"),
    "not aligned": lambda data: patched(data, NAME, 24, long(1)),
    "truncated.*ffn_up": lambda data: patched(data, NAME, 24, long(2**62)),
    "truncated: tensor": lambda data: data[:-1],
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(cause, out):
    out.write_bytes(DAMAGE[cause](write(out, {NAME.decode(): X}).read_bytes()))
    with pytest.raises(aq.FileFormatError, match=rf"out\.gguf.*{cause}"):
        aq.load(out)


def test_no_cut_or_changed_byte_gives_an_untyped_error(out):
    data = write(out, {NAME.decode(): X[:1, :8]}).read_bytes()
    refused = 0
    for at in range(len(data)):
        out.write_bytes(data[:at])
        with pytest.raises(aq.FileFormatError):
            aq.load(out)
        out.write_bytes(data[:at] + bytes([data[at] ^ 0x88]) + data[at + 1 :])
        try:
            aq.load(out)
        except aq.FileFormatError:
            refused += 1
    assert refused > len(data) / 2


def test_big_endian_files_are_named_and_split_files_are_read(out):
    with pytest.raises(aq.FileFormatError, match="big-endian"):
        aq.load(write(out, {"a": X}, endianess=gguf.GGUFEndian.BIG))
    write(out, {"a": X, "b": X}, split_max_tensors=1)
    tensors = aq.load(out.with_name("out-00001-of-00002.gguf"))
    np.testing.assert_array_equal([tensors["a"], tensors["b"]], [X, X])


def test_a_missing_extra_is_named(wide_model, out, monkeypatch):
    write(out, {"a": X})
    monkeypatch.setattr("anyquant_plugins.models.formats.detection.find_spec", lambda name: None)
    assert "lm_head.weight" in aq.load(wide_model)
    with pytest.raises(aq.BackendError, match="gguf extra"):
        aq.load(out)
