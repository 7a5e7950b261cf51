"""An output replaces only what anyquant wrote, wherever it is and whenever the run is killed."""

import itertools
import json
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import anyquant as aq
from paths import FIXTURES
from samples import model_tensors, write_model

RELEASED = FIXTURES / "outputs-0.1.0"
MANIFEST = ".anyquant-files.json"
WHOLE = {"scheme": "int4-g32", "method": "minmax"}
SHARDED = {"scheme": "int8-row", "method": "minmax", "shard_size": 40_000}
USERS_NAMES = [
    "train_config.json",
    "api_tokens.json",
    "vocab.xlsx",
    "tokenizer.ipynb",
    "pytorch_model.bin",
    "model-00007-of-00009.safetensors",
    "chat_template.jinja",
    "merges.txt",
    ".hidden",
    "runs/config.json",
    "runs/old/model.safetensors",
    "Größe 模型.txt",
]


SUBFOLDERS = {
    "modules.json": b'[{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}]',
    "1_Pooling/config.json": b"{}",
    "2_Dense/model.safetensors": b"dense",
    "2_Dense/inner/config.json": b"{}",
}


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def tree(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return files


@pytest.fixture
def fresh(model, tmp_path_factory):
    """The files that these options give in a new folder."""

    def make(options):
        folder = tmp_path_factory.mktemp("fresh") / "out"
        aq.quantize_checkpoint(model, folder, **options)
        return tree(folder)

    return make


@pytest.mark.parametrize(
    ("first", "second"),
    [*itertools.permutations([WHOLE, SHARDED, WHOLE | {"format": "anyquant"}], 2)],
)
def test_force_keeps_the_users_files_and_the_folder_itself(model, out, fresh, first, second):
    aq.quantize_checkpoint(model, out, **first)
    mine = fill(out, {name: name.encode() for name in USERS_NAMES})
    out.chmod(0o700)
    (out / "config.json").chmod(0o600)
    before = out.stat()
    report = aq.quantize_checkpoint(model, out, **second, force=True)
    assert tree(out) == fresh(second) | mine
    assert os.path.samestat(before, out.stat())
    assert [stat.S_IMODE(p.stat().st_mode) for p in (out, out / "config.json")] == [0o700, 0o600]
    assert "Kept chat_template.jinja, merges.txt, model-00007-of" in report.notices[-1]
    assert aq.load(out).keys() == model_tensors().keys()


def test_a_file_of_ours_goes_unless_the_user_has_changed_it(model, out, fresh):
    fill(model, {"vocab.txt": b"old", "merges.txt": b"old"})
    aq.quantize_checkpoint(model, out, **WHOLE)
    for name in ("vocab.txt", "merges.txt"):
        (model / name).unlink()
    edited = fill(out, {"merges.txt": b"new"})
    aq.quantize_checkpoint(model, out, **WHOLE, force=True)
    assert tree(out) == fresh(WHOLE) | edited


def test_force_removes_only_our_files_from_subfolders(model, out, fresh):
    templates = {f"additional_chat_templates/{name}.jinja": b"old" for name in ("rag", "tools")}
    fill(model, SUBFOLDERS | templates)
    aq.quantize_checkpoint(model, out, **WHOLE)
    (model / "modules.json").unlink()
    shutil.rmtree(model / "additional_chat_templates")
    mine = fill(out, {"1_Pooling/notes": b"mine", "additional_chat_templates/rag.jinja": b"new"})
    (out / "empty").mkdir()
    report = aq.quantize_checkpoint(model, out, **WHOLE, force=True)
    assert tree(out) == fresh(WHOLE) | mine
    folders = {path.name for path in out.iterdir() if path.is_dir()}
    assert folders == {"1_Pooling", "additional_chat_templates", "empty"}
    assert "Kept additional_chat_templates/rag.jinja in" in report.notices[-1]


def test_a_replaced_subfolder_keeps_its_mode_and_the_users_files(model, out, fresh):
    fill(model, SUBFOLDERS)
    aq.quantize_checkpoint(model, out, **SHARDED)
    mine = fill(out, {"2_Dense/notes": b"mine"})
    (out / "1_Pooling").chmod(0o700)
    fill(model, {"2_Dense/model.safetensors": b"newer"})
    aq.quantize_checkpoint(model, out, **WHOLE, force=True)
    assert tree(out) == fresh(WHOLE) | mine
    assert stat.S_IMODE((out / "1_Pooling").stat().st_mode) == 0o700


@pytest.mark.parametrize("kind", ["file", "link"])
def test_nothing_is_written_through_what_stands_in_a_subfolders_place(model, out, tmp_path, kind):
    fill(model, SUBFOLDERS)
    out.mkdir()
    mine = fill(tmp_path / "shared", {"config.json": b"mine"})
    place = out / "1_Pooling"
    place.touch() if kind == "file" else place.symlink_to(tmp_path / "shared")
    with pytest.raises(aq.OutputExistsError, match="1_Pooling is in the way"):
        aq.quantize_checkpoint(model, out, force=True, progress=pytest.fail)
    assert tree(tmp_path / "shared") == mine


def test_a_subfolder_of_the_output_may_not_be_the_source(tmp_path):
    source = write_model(tmp_path / "1_Pooling")
    fill(source, SUBFOLDERS)
    with pytest.raises(aq.OptionError, match="overlaps the source"):
        aq.quantize_checkpoint(source, tmp_path, force=True)


@pytest.mark.parametrize("options", [WHOLE, SHARDED, SHARDED | {"format": "anyquant"}])
@pytest.mark.parametrize("released", sorted(path.name for path in RELEASED.iterdir()))
def test_an_output_of_the_first_release_is_replaced(model, out, fresh, released, options):
    shutil.copytree(RELEASED / released, out)
    mine = fill(out, dict.fromkeys(USERS_NAMES, b"mine"))
    aq.quantize_checkpoint(model, out, **options, force=True)
    assert tree(out) == fresh(options) | mine


@pytest.mark.parametrize("theirs", ["float", "llm-compressor"])
def test_weights_that_would_hide_the_new_ones_are_named_before_any_work(model, out, theirs):
    shutil.copytree(model if theirs == "float" else RELEASED.parent / theirs / "W8A8", out)
    before = tree(out)
    with pytest.raises(aq.OutputExistsError, match=r"model\.safetensors would be loaded in place"):
        aq.quantize_checkpoint(model, out, **SHARDED, force=True, progress=pytest.fail)
    assert tree(out) == before


def test_a_folder_is_never_replaced_by_a_file(model, out):
    mine = fill(out, {"tokenizer.json/notes": b"mine"})
    with pytest.raises(aq.OutputExistsError, match=r"tokenizer\.json is a folder"):
        aq.quantize_checkpoint(model, out, force=True, progress=pytest.fail)
    assert tree(out) == mine


def test_a_link_in_the_output_is_replaced_and_its_target_is_not(model, out, tmp_path):
    out.mkdir()
    fill(tmp_path, {"shared.json": b"mine"})
    (out / "config.json").symlink_to(tmp_path / "shared.json")
    aq.quantize_checkpoint(model, out, force=True)
    assert (tmp_path / "shared.json").read_bytes() == b"mine"
    assert not (out / "config.json").is_symlink()


def test_a_manifest_cannot_name_files_outside_its_folder(model, out, tmp_path):
    aq.quantize_checkpoint(model, out)
    (out / "link").symlink_to(model)
    written = json.loads((out / MANIFEST).read_text())["files"]["tokenizer.json"]
    names = ["../model/tokenizer.json", str(model / "tokenizer.json"), "link/tokenizer.json"]
    names += ["\0", "x" * 5000, ""]
    (out / MANIFEST).write_text(json.dumps({"files": dict.fromkeys(names, written)}))
    aq.quantize_checkpoint(model, out, force=True)
    assert (model / "tokenizer.json").exists()


@pytest.mark.parametrize("damage", [b"", b"{", b"[]", b'{"files": 3}'])
def test_a_damaged_manifest_removes_nothing(model, out, fresh, damage):
    aq.quantize_checkpoint(model, out, **SHARDED)
    old = tree(out)
    (out / MANIFEST).write_bytes(damage)
    report = aq.quantize_checkpoint(model, out, **WHOLE, force=True)
    assert tree(out) == old | fresh(WHOLE)
    assert "Kept model-00001-of" in report.notices[-1]


def test_dequantizing_keeps_the_users_files(model, out, tmp_path):
    aq.quantize_checkpoint(model, tmp_path / "q")
    aq.quantize_checkpoint(model, out, **SHARDED)
    mine = fill(out, {"train_config.json": b"mine", "vocab.txt": b"mine"})
    with pytest.warns(aq.AnyquantWarning, match=r"Kept vocab\.txt"):
        aq.dequantize_checkpoint(tmp_path / "q", out, force=True)
    aq.dequantize_checkpoint(tmp_path / "q", tmp_path / "floats")
    assert tree(out) == tree(tmp_path / "floats") | mine


@pytest.mark.parametrize("exists", [True, False])
def test_the_output_may_be_a_link(model, out, tmp_path, fresh, exists):
    out.symlink_to(tmp_path / "real")
    if exists:
        (tmp_path / "real").mkdir()
    aq.quantize_checkpoint(model, out, **SHARDED)
    aq.quantize_checkpoint(model, out, **WHOLE, force=True)
    assert out.is_symlink()
    assert tree(tmp_path / "real") == fresh(WHOLE)


def test_the_output_may_be_the_current_folder_around_the_source(model, fresh, monkeypatch):
    monkeypatch.chdir(model.parent)
    before = tree(Path())
    aq.quantize_checkpoint("model", ".", **WHOLE, force=True)
    assert tree(Path()) == before | fresh(WHOLE)


def test_the_output_may_not_hold_the_sources_own_file(out):
    out.mkdir()
    save_file(model_tensors(), out / "anyquant.safetensors")
    with pytest.raises(aq.OptionError, match="overlaps the source"):
        aq.quantize_checkpoint(out / "anyquant.safetensors", out, force=True)


def test_a_replaced_file_stays_private(model, tmp_path):
    path = tmp_path / "out.safetensors"
    path.touch(0o600)
    aq.quantize_checkpoint(model, path, format="anyquant", force=True)
    aq.save(path, {"x": np.zeros(3)})
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def with_mounts(script, folder):
    """Run a shell script whose mounts no other process sees."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs permission to make a mount namespace")
    define = 'set -e; anyquant() { "$0" -m anyquant "$@" --scheme int4-g32 --method minmax; }'
    command = [*unshare, "sh", "-c", f"{define}; {script}", sys.executable]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_the_output_may_be_a_mount_point_whose_own_space_counts(model, tmp_path, fresh):
    result = with_mounts(
        "mkdir out small; mount -t tmpfs none out; mount -t tmpfs -o size=8k none small; "
        "anyquant quantize model out; cp -r out copy; anyquant quantize model small",
        tmp_path,
    )
    assert tree(tmp_path / "copy") == fresh(WHOLE)
    assert "small needs" in result.stderr.splitlines()[-1]


def test_a_single_file_may_be_a_mount_point(model, tmp_path):
    result = with_mounts(
        "touch host out.safetensors; mount --bind host out.safetensors; "
        "anyquant quantize model out.safetensors --format anyquant --force",
        tmp_path,
    )
    assert result.returncode == 0, result.stderr
    assert aq.load(tmp_path / "host").keys() == model_tensors().keys()


@pytest.mark.parametrize("name", ["old/notes.md", "notes.md"])
def test_a_workspace_that_holds_other_files_is_refused_and_kept(model, out, name):
    workspace = out.with_name(".out.partial")
    mine = fill(workspace, {name: b"mine"})
    assert str(workspace) in aq.quantize_checkpoint(model, out, **WHOLE, dry_run=True).problems[0]
    with pytest.raises(aq.OutputExistsError, match=r"remove .*\.out\.partial"):
        aq.quantize_checkpoint(model, out, **WHOLE, force=True)
    assert tree(workspace) == mine
    assert not out.exists()


def killed_at(step, work):
    """Do ``work`` in a process that is killed before its ``step``-th change to the disk."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0
    steps = itertools.count()
    changes = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link", "os.chmod"}

    def count(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in changes) and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(count)
        work()
        os._exit(0)
    finally:
        os._exit(1)


def arbitrary_files(random):
    stems = ["model", "anyquant", "config", "tokenizer", "vocab", "my tokens", "old", "lock"]
    ends = ["_config.json", "-00001-of-00099.safetensors", ".txt", ".bin", ".model", ".done", ""]
    folders = ["", "", "new/", "committed/", "1_Pooling/"]
    names = ("".join(map(random.choice, (folders, stems, ends))) for _ in range(12))
    chosen = [*names, *random.sample(USERS_NAMES, 4)]
    return {name: random.randbytes(random.randrange(200)) for name in chosen}


@pytest.mark.parametrize(
    ("earlier", "options"),
    [
        ("subfolders", WHOLE),
        (SHARDED, WHOLE),
        (WHOLE, SHARDED),
        ("compressed-tensors-sharded", WHOLE),
        ("empty", WHOLE),
        ("missing", WHOLE),
    ],
)
def test_a_kill_at_any_step_loses_nothing(model, out, fresh, earlier, options):
    if earlier == "subfolders":  # One subfolder goes, one changes, and one is new.
        fill(model, SUBFOLDERS)
        old = fresh(SHARDED)
        changes = {"modules.json": b'[{"path": "2_Dense"}]', "2_Dense/model.safetensors": b"new"}
        fill(model, changes | {"additional_chat_templates/rag.jinja": b"rag"})
    else:
        old = fresh(earlier) if isinstance(earlier, dict) else tree(RELEASED / earlier)
    new, force = fresh(options), earlier not in ("empty", "missing")

    def run():
        aq.quantize_checkpoint(model, out, **options, force=force)

    def visible():
        return {k: v for k, v in tree(out).items() if not k.startswith(".anyquant.partial/")}

    for step in itertools.count():
        seeded = random.Random(step)
        if earlier != "missing":
            out.mkdir()
        mine = fill(out, arbitrary_files(seeded)) if force else {}
        fill(out, old)
        was_killed = killed_at(step, run)
        for again in (True, False):
            found = visible()
            assert mine.items() <= found.items()
            # A folder with a config is one model or the other, and never a mixture.
            assert "config.json" not in found or found in (old | mine, new | mine)
            if again and found != new | mine:  # The run that recovers is killed too.
                killed_at(seeded.randrange(20), run)
        if force or visible() != new:
            run()
            assert tree(out) == new | mine
            assert all(any(path.iterdir()) for path in out.rglob("*") if path.is_dir())
            assert sorted(path.name for path in out.parent.iterdir()) == ["model", "out"]
        shutil.rmtree(out)
        shutil.rmtree(out.with_name(".out.partial"), ignore_errors=True)
        if not was_killed:
            break
    assert step > 20
