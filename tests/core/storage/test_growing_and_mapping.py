"""``aq.append``, and ``aq.load`` with ``mmap``."""

import json
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anyquant as aq
from samples import assert_same_bits, assert_same_tensor, weights

pytestmark = pytest.mark.needs("filelock")


def rows(count, scheme="int4-row", width=8, seed=0):
    return {"x": aq.quantize(weights((count, width), seed=seed), scheme), "ids": np.arange(count)}


@pytest.mark.parametrize("write", [aq.save, aq.append])
def test_a_map_reads_nothing_and_never_changes_the_file(tmp_path, write):
    q = aq.quantize(weights((4096, 1024)), "int8-row")
    write(tmp_path / "t", {"q": q, "none": np.zeros((0, 3))})
    aq.load(tmp_path / "t", mmap=True)
    tracemalloc.start()
    mapped = aq.load(tmp_path / "t", mmap=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < q.nbytes / 10
    assert mapped["none"].shape == (0, 3)
    assert_same_tensor(mapped["q"], q)
    mapped["q"].data[:] = 0
    assert_same_tensor(aq.load(tmp_path / "t")["q"], q)


@pytest.mark.parametrize(
    ("scheme", "width"),
    [("tcq2", 64), ("int3-row", 5), ("int4-asym-row", 8), ("q4_k", 256), ("bf16", 3)],
)
def test_appended_rows_are_those_of_one_tensor(tmp_path, scheme, width):
    parts = [rows(count, scheme, width, seed) for seed, count in enumerate((3, 1, 0, 5))]
    aq.append(tmp_path, parts[0])
    early = aq.load(tmp_path, mmap=True)
    for part in parts[1:]:
        aq.append(tmp_path, part)
    stored = aq.load(tmp_path)
    assert_same_tensor(stored["x"], aq.concat([part["x"] for part in parts]))
    assert stored["ids"].tolist() == [0, 1, 2, 0, 0, 1, 2, 3, 4]
    assert_same_bits(early["x"].dequantize(), parts[0]["x"].dequantize())


def test_a_collection_keeps_one_centre(tmp_path):
    x = weights((9, 64))
    aq.append(tmp_path, aq.quantize_vectors(x[:6], "tcq4"))
    with pytest.raises(aq.OptionError, match="like="):
        aq.append(tmp_path, aq.quantize_vectors(x[6:], "tcq4"))
    aq.append(tmp_path, aq.quantize_vectors(x[6:], like=aq.load(tmp_path, mmap=True)))
    found = aq.topk(x, aq.load(tmp_path, mmap=True), 1, metric="euclidean")[1]
    assert found.ravel().tolist() == list(range(9))


@pytest.mark.parametrize("failing", range(3))
def test_a_failed_call_adds_nothing(tmp_path, monkeypatch, failing):
    first, lost, second = (rows(3, "int3-row", 5, seed) for seed in range(3))
    aq.append(tmp_path, first)
    calls = iter(range(99))

    def fsync(_):
        if next(calls) == failing:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(aq.FileAccessError, match="No space"):
        aq.append(tmp_path, lost)
    assert_same_bits(aq.load(tmp_path)["x"].dequantize(), first["x"].dequantize())
    aq.append(tmp_path, second)
    assert_same_tensor(aq.load(tmp_path)["x"], aq.concat([first["x"], second["x"]]))


def test_writers_at_the_same_time_lose_nothing(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: aq.append(tmp_path / "t", {"ids": np.array([n])}), range(12)))
    assert sorted(aq.load(tmp_path / "t")["ids"]) == list(range(12))


@pytest.mark.parametrize(
    ("tensors", "error", "message"),
    [
        (rows(2, "int8-row"), aq.SchemeError, "stored as int4-row"),
        (rows(2, "int4"), aq.SchemeError, "coded together"),
        (rows(2, "nvfp4", 16), aq.SchemeError, "coded together"),
        (rows(2, width=6), aq.ShapeError, "cannot follow"),
        (rows(2) | {"ids": np.zeros(2, np.int8)}, aq.DTypeError, "int8"),
        (rows(2) | {"ids": np.int64(3)}, aq.ShapeError, "scalar"),
        ({"x": rows(2)["x"]}, aq.OptionError, "holds"),
        (rows(2)["x"], aq.DTypeError, "mapping"),
    ],
)
def test_rows_that_do_not_fit_change_nothing(tmp_path, tensors, error, message):
    aq.append(tmp_path, rows(3))
    before = {path: path.read_bytes() for path in tmp_path.glob("a*")}
    with pytest.raises(error, match=message):
        aq.append(tmp_path, tensors)
    assert before == {path: path.read_bytes() for path in tmp_path.glob("a*")}


def test_other_files_are_left_alone(tmp_path):
    aq.save(tmp_path / "array-0.bin", rows(2))
    for path in (tmp_path, tmp_path / "array-0.bin"):
        with pytest.raises(aq.OutputExistsError):
            aq.append(path, rows(2))
    assert [path.name for path in tmp_path.iterdir()] == ["array-0.bin"]
    with pytest.raises(aq.OptionError, match="drop mmap"):
        aq.load(tmp_path, mmap=True)


def test_a_damaged_folder_is_refused(tmp_path):
    aq.append(tmp_path, rows(3))
    manifest = tmp_path / "anyquant-rows.json"
    record = json.loads(manifest.read_text())
    for change in ({"version": 2}, {"arrays": {"ids": ["object", [3]]}}, {"arrays": {}}):
        manifest.write_text(json.dumps(record | change))
        with pytest.raises(aq.FileFormatError):
            aq.load(tmp_path)
    manifest.write_text(json.dumps(record))
    os.truncate(tmp_path / "array-0.bin", 5)
    for call in (lambda: aq.load(tmp_path, mmap=True), lambda: aq.append(tmp_path, rows(1))):
        with pytest.raises(aq.FileFormatError, match="truncated"):
            call()
