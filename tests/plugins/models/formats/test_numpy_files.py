"""NumPy's own files as sources."""

import io
import random
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from pieces import assert_rows_match
from samples import assert_same_tensor, weights

MATRIX = weights((70, 24))
ARRAYS = {
    "plain": MATRIX,
    "fortran": np.asfortranarray(MATRIX),
    "big endian é": MATRIX.astype(">f8"),
    "stack": np.asfortranarray(MATRIX.reshape(5, 14, 24).astype(">f2")),
    "vector": np.arange(100, dtype=">i4"),
    "mask": MATRIX > 0,
    "scalar": np.array(3.5),
    "empty": np.zeros((0, 4), np.uint16),
    "no columns": np.zeros((4, 0), np.float32),
    "complex": (MATRIX + 1j).astype(">c8"),
}


def assert_loads(path, arrays):
    loaded = aq.load(path)
    assert loaded.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded[name], array.astype(array.dtype.name), strict=True)
    assert_rows_match(path)


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def header(shape):
    fields = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), fields)
    return buffer.getvalue()


@pytest.mark.parametrize("name", ARRAYS)
def test_npy(tmp_path, name):
    np.save(tmp_path / f"{name}.npy", ARRAYS[name])
    assert_loads(tmp_path / f"{name}.npy", {name: ARRAYS[name]})


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, save):
    save(tmp_path / "a.npz", **ARRAYS)
    assert_loads(tmp_path / "a.npz", ARRAYS)


def test_a_lone_matrix_is_quantized_whatever_its_name(tmp_path):
    source, out = tmp_path / "embeddings.NPY", tmp_path / "out.safetensors"
    source.write_bytes(npy(np.asfortranarray(MATRIX)))
    aq.quantize_checkpoint(source, out, "int8-row", method="minmax")
    assert_same_tensor(aq.load(out)["embeddings"], aq.quantize(MATRIX, "int8-row"))


@pytest.mark.parametrize("suffix", [".npz", ".bin"])
def test_safetensors_under_another_suffix(tmp_path, suffix):
    aq.save(tmp_path / f"a{suffix}", {"w": MATRIX})
    np.testing.assert_array_equal(aq.load(tmp_path / f"a{suffix}")["w"], MATRIX)


BAD = {
    "never unpickled": npy(np.array([{}], object)),
    "holds dtype .*'a'": npy(np.zeros(2, [("a", "f4")])),
    "dtype <U1": npy(np.array(["a"])),
    "is truncated: its header": npy(MATRIX)[:-1],
    "trailing bytes": npy(MATRIX) + b"\0",
    "header is truncated": npy(MATRIX)[:30],
    "describes 4,000,000,000,128 bytes": header((10**6, 10**6)),
    "not that of any array": header((-1, 2)),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_array_is_named(tmp_path, cause):
    (tmp_path / "a.npy").write_bytes(BAD[cause])
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("w.npy", BAD[cause])
    for name in ("a.npy", "a.npz"):
        with pytest.raises(aq.FileFormatError, match=f"{name}.*{cause}"):
            open_checkpoint(tmp_path / name)


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".bin", ".pt"])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"", "is empty"),
        (b"<html>", "is not a"),
    ],
)
def test_a_foreign_file_is_named(tmp_path, suffix, data, cause):
    (tmp_path / f"a{suffix}").write_bytes(data)
    with pytest.raises(aq.FileFormatError, match=f"a{suffix} .*{cause}"):
        aq.load(tmp_path / f"a{suffix}")


def test_a_member_larger_than_its_archive_allows(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("w.npy", header((10**6, 10**6)))
        archive.infolist()[0].file_size += 4 * 10**12
    with pytest.raises(aq.FileFormatError, match="cannot come from"):
        open_checkpoint(tmp_path / "a.npz")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damage_gives_the_right_values_or_an_error(tmp_path, save):
    path, small, chance = tmp_path / "a.npz", MATRIX[:2, :4], random.Random(0)
    save(path, w=small)
    whole, refused = path.read_bytes(), 0
    for place in range(len(whole)):
        flipped = bytes([whole[place] ^ chance.randrange(1, 256)])
        for data in (whole[:place], whole[:place] + flipped + whole[place + 1 :]):
            path.write_bytes(data)
            try:
                np.testing.assert_array_equal(aq.load(path)["w"], small)
            except aq.AnyquantError:
                refused += 1
    assert refused > len(whole)


@pytest.mark.parametrize(
    ("save", "order"), [(np.save, "C"), (np.save, "F"), (np.savez, "F"), (np.savez_compressed, "C")]
)
def test_rows_take_little_memory(tmp_path, save, order):
    save(tmp_path / "a", np.ones((8192, 128), np.float32, order))
    checkpoint = open_checkpoint(next(tmp_path.iterdir()))
    (name,) = checkpoint.tensors
    tracemalloc.start()
    total = sum(checkpoint.read_rows(name, range(n, n + 256)).sum() for n in range(0, 8192, 256))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert total == 8192 * 128
    assert peak < checkpoint.tensors[name].nbytes / 4


def test_pytorch_files_name_their_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(
        sys.modules, "anyquant_plugins.models.formats.array_files.torch_files", raising=False
    )
    (tmp_path / "a.pt").write_bytes(b"PK\3\4")
    with pytest.raises(aq.BackendError, match=r"a\.pt .* torch extra"):
        aq.load(tmp_path / "a.pt")
