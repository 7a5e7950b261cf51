import json

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import anyquant as aq
from paths import FIXTURES
from samples import UNNAMED_SCHEMES, assert_same_bits, assert_same_tensor, weights

pytestmark = pytest.mark.versions


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tensors é.safetensors"


def rewrite_header(path, change):
    raw = path.read_bytes()
    end = 8 + int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8:end])
    record = json.loads(header["__metadata__"]["anyquant"])
    change(header, record)
    header["__metadata__"]["anyquant"] = json.dumps(record)
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + raw[end:])


@pytest.mark.parametrize(
    "scheme", ["int8", "uint3-g7", "fp8-asym-2x5", "int16-ch1", "bf16", *UNNAMED_SCHEMES], ids=str
)
@pytest.mark.parametrize("shape", [(5, 33), (0, 4)])
def test_a_tensor_comes_back_whole_from_any_library(xp, path, scheme, shape):
    q = aq.quantize(xp(weights(shape)), scheme)
    aq.save(path, {"w": q})
    loaded = aq.load(path)["w"]
    assert_same_tensor(loaded, q)
    assert_same_bits(loaded.dequantize(), xp.numpy(q.dequantize()))
    with safe_open(path, "numpy") as file:
        assert sum(file.get_tensor(name).nbytes for name in list(file.keys())) == q.nbytes


def test_the_documented_layout_is_enough_to_decode(path):
    q = aq.quantize(weights((3, 8)), "uint4-g4")
    aq.save(path, {"w": q})
    with safe_open(path, "numpy") as file:
        record = json.loads(file.metadata()["anyquant"])
        codes, zero = (file.get_tensor(name) for name in ("w:codes", "w:zero_point:codes"))
        scale = file.get_tensor("w:scale")
    assert record["version"] == 1
    assert record["tensors"] == {"w": {"scheme": 0, "shape": [3, 8], "dtype": "float32"}}
    codes, zero = (np.stack([a & 15, a >> 4], 1).astype(np.float32) for a in (codes, zero))
    values = (codes.reshape(6, 4) - zero.reshape(6, 1)) * scale.reshape(6, 1)
    assert_same_bits(values.reshape(3, 8), q.dequantize())


def test_plain_arrays_of_any_dtype_and_strides(path):
    x = weights((4, 6))
    arrays = {
        "transposed": x.T,
        "big-endian": x.astype(">f8"),
        "bfloat": x.astype(ml_dtypes.bfloat16)[::2],
        "scalar": np.array(7),
        "flags": x > 0,
        "empty": np.zeros((0, 3), np.int16),
    }
    aq.save(path, arrays)
    loaded = aq.load(path)
    with safe_open(path, "numpy") as file:
        for name, array in arrays.items():
            expected = array.astype(array.dtype.newbyteorder("="))
            assert_same_bits(loaded[name], expected)
            assert_same_bits(file.get_tensor(name), expected)


def test_a_file_of_layout_version_1_still_opens():
    tensors = aq.load(FIXTURES / "tensors-v1.safetensors")
    quantized = {name: q for name, q in tensors.items() if isinstance(q, aq.QuantizedTensor)}
    assert len(quantized) == 12
    for name, q in quantized.items():
        assert_same_bits(q.dequantize(), tensors[f"{name} decoded"])


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ([1], "mapping"),
        ({"w": [1.0]}, "tensor 'w': expected an array"),
        ({"w": np.array(["text"])}, "cannot hold dtype"),
        ({"__metadata__": np.ones(1)}, "reserves"),
        ({"w": aq.quantize(weights(2), "int8"), "w:scale": np.ones(1)}, "two tensors"),
    ],
)
def test_a_failed_save_leaves_the_old_file(path, tensors, message):
    path.write_bytes(b"precious")
    with pytest.raises(aq.AnyquantError, match=message):
        aq.save(path, tensors)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"precious"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda raw: b"", "is empty"),
        (lambda raw: raw[:-1], "is truncated"),
        (lambda raw: raw[:20], "truncated within its header"),
        (lambda raw: raw + b"\0", "trailing bytes"),
        (lambda raw: b"PK\3\4" + raw, "not a safetensors file"),
        (lambda raw: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda raw: raw[:9] + b"?" + raw[10:], "not valid JSON"),
    ],
)
def test_a_damaged_file_is_named(path, spoil, message):
    save_file({"w": weights(8)}, path)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(aq.FileFormatError, match=message) as caught:
        aq.load(path)
    assert str(path) in str(caught.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header, record: record.update(version=4), "reads up to 3; upgrade"),
        (lambda header, record: record["tensors"]["w"].update(shape=[99]), "'w:codes' is missing"),
        (
            lambda header, record: record["schemes"][0]["element"].update(bits=99),
            "scheme is invalid",
        ),
        (lambda header, record: record["schemes"][0].update(axis=5), "needs axis 5"),
        (lambda header, record: header["w:codes"].update(shape=[2**62]), "no consistent shape"),
        (lambda header, record: header["w:codes"].update(data_offsets=[0, 8]), "overlaps"),
    ],
)
def test_an_inconsistent_header_is_refused(path, change, message):
    aq.save(path, {"w": aq.quantize(weights(8), "int8")})
    rewrite_header(path, change)
    with pytest.raises(aq.FileFormatError, match=message):
        aq.load(path)


def test_random_damage_gives_a_result_or_an_anyquant_error(path):
    aq.save(path, {"w": aq.quantize(weights((2, 32)), UNNAMED_SCHEMES[4])})
    raw, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(1500):
        damaged = bytearray(raw)
        damaged[rng.integers(len(raw))] = rng.choice(list(b'0129-"[]{},:.a'))
        path.write_bytes(damaged)
        try:
            [q.dequantize() for q in aq.load(path).values() if isinstance(q, aq.QuantizedTensor)]
        except aq.AnyquantError:
            refused += 1
    assert refused > 1000


def test_missing_paths(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        aq.load("some/model")
    with pytest.raises(aq.FileAccessError, match="cannot write"):
        aq.save(tmp_path / "no" / "folder.safetensors", {})


def test_every_reader_and_writer_expands_the_home_folder(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    q = aq.quantize(weights((2, 32)), "int8")
    aq.save("~/tree.safetensors", {"w": q})
    for load in (aq.load, aq.load_tree):
        assert_same_tensor(load("~/tree.safetensors")["w"], q)
    aq.Observer("minmax", "int8").update(weights(8)).save("~/observer.safetensors")
    assert aq.load_observer("~/observer.safetensors").params().scale > 0
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    "make",
    [
        lambda n: aq.Scheme(aq.Float(n(4), n(3), n(7))),
        lambda n: aq.Scheme(aq.Int(8), scale_dtype=aq.PowerOfTwo(n(8), n(127))),
        lambda n: aq.Scheme(aq.Int(n(4), signed=n(1) > 0, narrow=n(1) > 0)),
        lambda n: aq.Scheme(
            aq.Int(4), transform=aq.get_scheme("int4-h4").transform, run_axis=n(-2)
        ),
    ],
)
def test_a_scheme_made_of_numpy_scalars_is_saved(path, make):
    aq.save(path, {"w": aq.quantize(weights((4, 32)), make(np.int8))})
    assert_same_tensor(aq.load(path)["w"], aq.quantize(weights((4, 32)), make(int)))
