"""Outputs under Windows's rules for files, which Linux imitates."""

import ctypes
import errno
import mmap
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import anyquant as aq
from anyquant.storage import growing_files
from anyquant_plugins.models.hub.snapshot import Snapshot
from anyquant_plugins.models.hub.source import _disk_problem
from samples import contents, write_model
from windows_rules import windows_rules  # noqa: F401

OPTIONS = {"scheme": "int4-g32", "method": "minmax", "format": "anyquant"}


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model")


def test_a_file_that_is_open_or_mapped_stays(tmp_path):
    (path := tmp_path / "file").write_bytes(b"1")
    with path.open("rb") as file:
        with pytest.raises(PermissionError):
            path.unlink()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with mapped, pytest.raises(PermissionError):
        path.rename(tmp_path / "other")


@pytest.mark.parametrize("name", ["out", "out.safetensors", "new/folders/out"])
def test_a_second_run_replaces_the_output_and_no_workspace_stays(model, tmp_path, name):
    aq.quantize_checkpoint(model, tmp_path / name, "int8-row", format="anyquant")
    assert not list(tmp_path.rglob("*.partial"))
    aq.quantize_checkpoint(model, tmp_path / name, force=True, **OPTIONS)
    assert not list(tmp_path.rglob("*.partial"))
    aq.quantize_checkpoint(model, fresh := tmp_path / f"fresh{Path(name).suffix}", **OPTIONS)
    assert contents(tmp_path / name) == contents(fresh)


def test_a_workspace_that_an_earlier_run_left_is_used_and_removed(model, tmp_path):
    for name in ("out", ".out.partial"):
        (tmp_path / name).mkdir()
    (tmp_path / ".out.partial/lock").touch()
    aq.quantize_checkpoint(model, tmp_path / "out", **OPTIONS)
    assert {path.name for path in tmp_path.iterdir()} == {"model", "out"}


def test_a_failed_run_leaves_none_of_its_folders(model, tmp_path):
    def fail(*_):
        raise aq.OptionError("stop")

    with pytest.raises(aq.OptionError, match="stop"):
        aq.quantize_checkpoint(model, tmp_path / "new/out", progress=fail, **OPTIONS)
    assert list(tmp_path.iterdir()) == [model]


@pytest.fixture
def sparse_files(monkeypatch):
    """Stand in for two calls of Windows, and return the descriptors that were made sparse."""
    if os.name == "nt":
        pytest.skip("the other tests make the real calls")
    marked = []

    def control(handle, code, *_):
        assert code == (9 << 16 | 49 << 2)  # The file system's function 49.
        marked.append(handle.value)

    def set_end(handle):
        os.ftruncate(handle.value, os.lseek(handle.value, 0, os.SEEK_CUR))
        return True

    system = SimpleNamespace(DeviceIoControl=control, SetEndOfFile=set_end)
    monkeypatch.setattr(ctypes, "WinDLL", lambda *_, **__: system, raising=False)
    monkeypatch.setitem(sys.modules, "msvcrt", SimpleNamespace(get_osfhandle=int))
    monkeypatch.setattr(growing_files, "sys", SimpleNamespace(platform="win32"))
    return marked


def test_an_output_is_not_sparse_and_has_the_same_bytes(model, tmp_path, request):
    aq.quantize_checkpoint(model, tmp_path / "expected", **OPTIONS)
    marked = request.getfixturevalue("sparse_files")
    aq.quantize_checkpoint(model, tmp_path / "out", **OPTIONS)
    assert (contents(tmp_path / "out"), marked) == (contents(tmp_path / "expected"), [])


def test_a_dry_run_s_stand_in_is_sparse(model, tmp_path, sparse_files, monkeypatch):
    stored = (model / "model.safetensors").read_bytes()
    reply = SimpleNamespace(content=stored)
    monkeypatch.setattr("anyquant_plugins.models.hub.snapshot._get", lambda *_, **__: reply)
    snapshot = Snapshot("us/tiny", "a" * 40, {"model.safetensors": len(stored)}, tmp_path)
    snapshot.write_stand_in("model.safetensors")
    header = stored[: 8 + int.from_bytes(stored[:8], "little")]
    assert (snapshot.folder / "model.safetensors").read_bytes() == header.ljust(len(stored), b"\0")
    assert len(sparse_files) == 1


def test_cached_files_are_reused_without_symbolic_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, "A required privilege is not held by the client")

    monkeypatch.setattr(Path, "symlink_to", refuse)
    snapshot = Snapshot("us/tiny", "a" * 40, {"config.json": 2}, tmp_path / "cache")
    snapshot.folder.mkdir(parents=True)
    (snapshot.folder / "config.json").write_bytes(b"{}")
    assert not snapshot.in_cache(tmp_path / "other", ["config.json"]).lacking(["config.json"])


def test_an_unwritable_cache_is_recognized_in_windows_s_words():
    assert _disk_problem(OSError(errno.EACCES, "Access is denied")) == "Access is denied"
    assert _disk_problem(OSError(errno.ECONNRESET, "The connection was closed")) is None
