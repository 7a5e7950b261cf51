"""Files of torch.save as sources."""

import json
import os
import zipfile
from pathlib import Path

import pytest
import torch

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from anyquant_plugins.models.formats.array_files import torch_files
from pieces import assert_rows_match
from samples import write_model

pytestmark = [pytest.mark.needs("torch"), pytest.mark.versions]

BASE = torch.randn(70, 24, generator=torch.Generator().manual_seed(0))
TENSORS = {
    "plain": BASE,
    "tied": BASE,
    "slice": BASE[3:50, ::2],
    "transposed": BASE.T,
    "permuted": BASE.reshape(5, 14, 24).permute(2, 0, 1),
    "expanded": torch.arange(40).expand(2, -1),
    "parameter": torch.nn.Parameter(BASE.bfloat16()),
    "fp8": BASE.to(torch.float8_e4m3fn),
    "mask": BASE[:, 0] > 0,
    "scalar": torch.tensor(3),
    "empty": torch.zeros(0, 4),
}


def assert_loads(path, tensors):
    loaded = aq.load(path, backend="torch")
    assert loaded.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert loaded[name].dtype == tensor.dtype
        assert torch.equal(loaded[name].float(), tensor.float())


@pytest.mark.parametrize("kind", ["zip", "legacy", "compressed"])
def test_any_tensor(tmp_path, kind):
    path = tmp_path / "modèle 1.pth"
    tensors = {name: x for name, x in TENSORS.items() if (name, kind) != ("fp8", "legacy")}
    torch.save(tensors, path, _use_new_zipfile_serialization=kind != "legacy")
    if kind == "compressed":
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in members.items():
                archive.writestr(name, data)
    assert_loads(path, tensors)
    assert_rows_match(path)


def test_names(tmp_path):
    path = tmp_path / "w.pt"
    torch.save(BASE, path)
    assert_loads(path, {"w": BASE})
    torch.save({"a": {"b": BASE}, "c": [BASE]}, path)
    assert_loads(path, {"a.b": BASE, "c.0": BASE})
    torch.save({"epoch": 3, "state_dict": {"a": BASE}, "optimizer": {"m": BASE}}, path)
    with pytest.warns(aq.AnyquantWarning, match="not 'epoch', 'optimizer'"):
        assert_loads(path, {"a": BASE})


def as_pytorch_folder(folder, shards):
    tensors = aq.load(folder, backend="torch")
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    files = [f"pytorch_model-{n}.bin" for n in range(shards)] if shards else ["pytorch_model.bin"]
    places = {name: files[number % len(files)] for number, name in enumerate(tensors)}
    for file in files:
        torch.save({name: x for name, x in tensors.items() if places[name] == file}, folder / file)
    if shards:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


@pytest.mark.parametrize("shards", [0, 3])
def test_a_folder_quantizes_like_its_safetensors(tmp_path, shards):
    model = write_model(tmp_path / "model")
    aq.quantize_checkpoint(model, tmp_path / "a", "int8-row", method="minmax")
    as_pytorch_folder(model, shards)
    aq.quantize_checkpoint(model, tmp_path / "b", "int8-row", method="minmax")
    assert not list((tmp_path / "b").glob("pytorch_model*"))
    first, second = (aq.load(tmp_path / name, backend="torch") for name in "ab")
    assert first.keys() == second.keys()
    for name, value in first.items():
        assert torch.equal(value.data, second[name].data)


def test_safetensors_come_first(tmp_path):
    (write_model(tmp_path / "model") / "pytorch_model.bin").write_bytes(b"")
    assert open_checkpoint(tmp_path / "model").format == "safetensors"


def test_a_broken_index(tmp_path):
    model = as_pytorch_folder(write_model(tmp_path / "model"), 2)
    for file, cause in [
        ("pytorch_model-0.bin", "lacks 'w'"),
        ("gone.bin", "gone.bin"),
        ("../a.bin", "not a file within"),
    ]:
        (model / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": {"w": file}}))
        with pytest.raises(aq.AnyquantError, match=cause):
            open_checkpoint(model)


@pytest.mark.parametrize("zipped", [True, False])
def test_no_pickled_code_is_run(tmp_path, zipped):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"w": MakesFolder()}, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(aq.FileFormatError, match=r"a\.pt.*mkdir.*never run"):
        aq.load(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


def endless():
    items = []
    items.append(items)
    return items


BAD = {
    "never run": lambda: torch.nn.Linear(2, 2),
    "no tensors": lambda: {"epoch": 1},
    "exceeds the file": lambda: torch.zeros(1).expand(10**6, 10**6),
    "sparse": BASE.to_sparse,
    "without data": lambda: BASE.to("meta"),
    "dtype complex128": lambda: BASE.to(torch.complex128),
    "would be named 'a.b'": lambda: {"a.b": BASE, "a": {"b": BASE + 1}},
    "without end": endless,
}


@pytest.mark.parametrize("cause", BAD)
def test_what_is_not_weights_is_named(tmp_path, cause):
    torch.save(BAD[cause](), tmp_path / "a.pt")
    with pytest.raises(aq.FileFormatError, match=f"a.pt.*{cause}"):
        open_checkpoint(tmp_path / "a.pt")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_truncated_file_is_named(tmp_path, zipped):
    path = tmp_path / "a.bin"
    torch.save({"w": BASE}, path, _use_new_zipfile_serialization=zipped)
    whole = path.read_bytes()
    for length in range(2, len(whole), 211):
        path.write_bytes(whole[:length])
        with pytest.raises(aq.FileFormatError, match=r"a\.bin.*truncated"):
            open_checkpoint(path)


def resident_bytes(path):
    """Of the file's mappings in this process."""
    total, inside = 0, False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        label, value, *_ = [*line.split(), ""]
        if not label.endswith(":"):
            inside = line.endswith(str(path))
        elif inside and label == "Rss:":
            total += 1024 * int(value)
    return total


def test_rows_leave_little_of_the_file_resident(tmp_path, monkeypatch):
    monkeypatch.setattr(torch_files, "_MOST_RESIDENT", 1 << 20)
    torch.save(torch.ones(8192, 1024), path := tmp_path / "w.pt")
    checkpoint, peak = open_checkpoint(path), 0
    for start in range(0, 8192, 512):
        assert checkpoint.read_rows("w", range(start, start + 512)).all()
        peak = max(peak, resident_bytes(path))
    assert 0 < peak < checkpoint.nbytes / 3
