"""The real Hub client against a small Hub on loopback. It reads its settings when imported."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import version
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from safetensors.numpy import save

import anyquant as aq
from lora_files import write_adapter
from samples import write_sharded_model
from unwritable import refusing_writes

pytestmark = pytest.mark.versions

COMMIT, OLDER = "a" * 40, "b" * 40
REVISIONS = {"main": COMMIT, "v1": OLDER, COMMIT: COMMIT, OLDER: OLDER}
SHARDS = ["pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin"]


class Hub(BaseHTTPRequestHandler):
    commit = COMMIT

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if self.server.failures.get(path):
            return self.reply(self.server.failures[path].pop())
        if self.headers.get("Authorization") == "Bearer stale":
            return self.reply(401)
        _, repository, *rest = f"{path}/".removeprefix("/api/models")[1:].split("/")
        if (files := self.server.repositories.get(repository)) is None:
            return self.reply(401, error="RepoNotFound")
        self.commit = self.server.revisions.get(rest[1] if rest[0] else "main")
        if self.commit is None:
            return self.reply(404, error="RevisionNotFound")
        if self.commit == OLDER:
            files = self.server.older
        if rest[0] == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in files.items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if rest[0] != "resolve":
            siblings = [{"rfilename": name} for name in files]
            info = {"id": f"us/{repository}", "sha": self.commit, "siblings": siblings}
            return self.reply(200, json.dumps(info).encode())
        if repository == "gated":
            return self.reply(403, error="GatedRepo")
        name = "/".join(rest[2:-1])
        if (repository, name) == ("broken", "tokenizer.json"):
            return self.reply(400)
        if self.command == "GET":
            self.server.sent.append(name)
        if span := self.headers.get("Range"):
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            return self.reply(206, files[name][first : last + 1])
        return self.reply(200, files[name])

    do_HEAD = do_GET

    def reply(self, status, body=b"", error=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": digest(body), "X-Repo-Commit": self.commit}
        for name, value in (headers | {"X-Error-Code": error}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path):
    model = {path.name: path.read_bytes() for path in write_sharded_model(tmp_path / "m").iterdir()}
    others = {"pytorch_model.bin": b"1", "training_args.bin": b"2", "onnx/config.json": b"3"}
    index = json.dumps({"weight_map": {name: name for name in SHARDS}}).encode()
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.repositories = {
        **dict.fromkeys(["tiny", "gated", "broken"], model | others | {"all.safetensors": b""}),
        "old": {"config.json": b"{}", **others},
        "old-shards": {"pytorch_model.bin.index.json": index, **dict.fromkeys(SHARDS, b"4")},
        "empty": {"config.json": b"{}"},
        "nested": {"config.json": b"{}", **{f"a/b/{name}": data for name, data in model.items()}},
        "ggufs": {"README.md": b"", "tiny-Q8_0.gguf": b""},
        "graphs": {"config.json": b"{}", "onnx/model.onnx": b""},
    }
    server.older = {"model.safetensors": save({"old.weight": np.eye(32, dtype=np.float32)})}
    server.sent, server.failures, server.revisions = [], {}, dict(REVISIONS)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def python(hub, tmp_path):
    settings = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    settings |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "no_proxy": "127.0.0.1",
    }

    def run(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, env=settings, cwd=tmp_path, capture_output=True, text=True)

    return run


@pytest.fixture
def anyquant(python):
    """Runs a command line, after the Python statements in ``setup``."""

    def run(line, setup=""):
        return python(
            "-c", f"{setup}\nfrom anyquant_plugins.models.cli import main; main()", *line.split()
        )

    return run


def snapshot(tmp_path, repository):
    return tmp_path / "cache" / f"models--us--{repository}" / "snapshots" / COMMIT


def fetched(tmp_path, repository):
    return contents(snapshot(tmp_path, repository)).keys()


def contents(folder):
    paths = filter(os.path.isfile, folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def go_offline(hub):
    hub.shutdown()
    hub.server_close()


def error_of(result):
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
    return result.stderr


def first_shard(tmp_path):
    return min(snapshot(tmp_path, "tiny").glob("*.safetensors"))


def test_a_model_is_fetched_once_and_then_needs_no_network(hub, python, tmp_path):
    assert "15 tensors" in python("-m", "anyquant", "inspect", "us/tiny").stdout
    assert fetched(tmp_path, "tiny") == {path.name for path in (tmp_path / "m").iterdir()}
    go_offline(hub)
    assert "15 tensors" in python("-m", "anyquant", "inspect", "us/tiny").stdout
    failed = python("-m", "anyquant", "inspect", "us/old")
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)
    assert "us/old is not a local path, and the Hub cannot be reached" in failed.stderr


def test_a_dry_run_fetches_no_weights(hub, python, tmp_path):
    result = python("-m", "anyquant", "quantize", "us/tiny", "out", "--dry-run", "--json")
    local = aq.quantize_checkpoint(tmp_path / "m", tmp_path / "out")
    assert json.loads(result.stdout)["output_bytes"] == local.output_bytes
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("flags", ["--scheme int8-row", "--size 90kB"])
def test_a_dry_run_of_a_newer_commit_leaves_the_cache_alone(hub, anyquant, tmp_path, flags):
    hub.revisions["main"] = OLDER
    assert "old.weight" in anyquant("inspect us/tiny").stdout
    hub.revisions["main"], before = COMMIT, contents(tmp_path / "cache")
    result = anyquant(f"quantize us/tiny out --dry-run --method minmax {flags}")
    assert "q_proj" in result.stdout, result.stderr
    assert contents(tmp_path / "cache") == before
    go_offline(hub)
    assert "old.weight" in anyquant("inspect us/tiny").stdout


def test_a_failed_download_leaves_the_earlier_commit_usable(hub, anyquant):
    hub.revisions["main"] = OLDER
    assert anyquant("inspect us/broken").returncode == 0
    hub.revisions["main"] = COMMIT
    assert "its download failed" in error_of(anyquant("inspect us/broken"))
    go_offline(hub)
    assert "old.weight" in anyquant("inspect us/broken").stdout


@pytest.mark.parametrize(
    ("status", "line"), [(429, "inspect us/tiny"), (503, "quantize us/tiny out --dry-run")]
)
def test_a_busy_hub_is_asked_again(hub, anyquant, status, line):
    shard = min(name for name in hub.repositories["tiny"] if name.startswith("model-"))
    paths = ["/api/models/us/tiny/revision/main", f"/us/tiny/resolve/{COMMIT}/{shard}"]
    if not version("huggingface_hub").startswith("1."):  # That client lists the files only once.
        paths.append(f"/api/models/us/tiny/tree/{COMMIT}")
    hub.failures = {path: [status] for path in paths}
    result = anyquant(line)
    assert result.returncode == 0, result.stderr
    assert not any(hub.failures.values())


def test_a_stale_token_does_not_bar_the_cache(anyquant):
    stale = "import os; os.environ['HF_TOKEN'] = 'stale'"
    assert "if your token has expired" in error_of(anyquant("inspect us/tiny", stale))
    expected = anyquant("inspect us/tiny").stdout
    assert anyquant("inspect us/tiny", stale).stdout == expected != ""


@pytest.mark.needs("gguf")
def test_a_model_that_gguf_cannot_hold_is_refused_before_its_weights(hub, anyquant):
    hub.repositories["tiny"] |= {"config.json": b'{"model_type": "whisper"}'}
    assert "a model of type 'whisper'" in error_of(anyquant("quantize us/tiny out.gguf"))
    assert not any(name.endswith(".safetensors") for name in hub.sent)


def test_only_the_subfolders_that_the_model_needs_are_fetched(hub, anyquant, tmp_path):
    needed = {
        "modules.json": b'[{"path": ""}, {"path": "2_Dense"}, {"path": "3_Normalize"}]',
        "2_Dense/config.json": b"{}",
        "2_Dense/model.safetensors": save({"linear.weight": np.eye(3, dtype=np.float32)}),
        "additional_chat_templates/rag.jinja": b"rag",
    }
    others = ["2_Dense/pytorch_model.bin", "original/params.json", "extra/a.json", "head.pt"]
    model = contents(tmp_path / "m")
    hub.repositories["parts"] = model | needed | dict.fromkeys(others, b"x")
    dry = json.loads(anyquant("quantize us/parts out --dry-run --json").stdout)
    assert not (tmp_path / "cache").exists()
    report = json.loads(anyquant("quantize us/parts out --json").stdout)
    assert fetched(tmp_path, "parts") == model.keys() | needed
    assert needed.items() <= contents(tmp_path / "out").items()
    assert report["notices"] == dry["notices"]
    assert any("Left out extra/, head.pt of us/parts" in each for each in report["notices"])


def test_an_adapter_and_its_base_are_fetched_at_the_adapters_revision(hub, python, tmp_path):
    options = {"base_model_name_or_path": "us/tiny", "revision": "v1"}
    adapter = contents(write_adapter(tmp_path / "a", {"old": (32, 32)}, **options))
    hub.repositories["lora"] = adapter | {"checkpoint-5/adapter_config.json": b"{}"}
    script = "import anyquant as aq; print(aq.quantize_checkpoint('us/lora', 'out', {}).notices)"
    assert "us/lora is merged into us/tiny" in python("-c", script.format("dry_run=True")).stdout
    assert not (tmp_path / "cache").exists()
    assert "us/lora is merged into us/tiny" in python("-c", script.format("'int8-row'")).stdout
    assert fetched(tmp_path, "lora") == adapter.keys()
    assert np.abs(aq.load(tmp_path / "out")["old.weight"].dequantize() - np.eye(32)).max() > 0.1


def test_a_pipeline_names_its_models_and_a_part_has_one_variant_fetched(hub, anyquant, tmp_path):
    weights = hub.older["model.safetensors"]
    names = ["unet/diffusion_pytorch_model", "unet/diffusion_pytorch_model.fp16", "all-in-one"]
    files = {f"{name}.safetensors": weights for name in names}
    hub.repositories["sd"] = files | {"model_index.json": b"{}", "scheduler/config.json": b"{}"}
    assert "several models; name one of them: us/sd/unet\n" in error_of(anyquant("inspect us/sd"))
    assert hub.sent == []
    assert "1 tensor" in anyquant("inspect us/sd/unet").stdout
    assert hub.sent == ["unet/diffusion_pytorch_model.safetensors"]


def test_a_whole_pipeline_has_only_its_components_fetched(hub, anyquant, tmp_path):
    index = {name: ["diffusers", name.title()] for name in ("unet", "vae", "scheduler")}
    small = ["LICENSE", "scheduler/scheduler_config.json", "unet/config.json", "vae/config.json"]
    needed = dict.fromkeys(small, b"{}") | {"model_index.json": json.dumps(index).encode()}
    weights, stem = hub.older["model.safetensors"], "diffusion_pytorch_model"
    needed |= {f"{name}.safetensors": weights for name in (f"unet/{stem}", f"vae/{stem}.fp16")}
    spare = ["all-in-one.safetensors", f"unet/{stem}.fp16.safetensors", "other/model.safetensors"]
    hub.repositories["sd"] = needed | dict.fromkeys(spare, weights)
    assert "1 layer in int8-row" in anyquant("quantize us/sd out --dry-run").stdout
    assert not (tmp_path / "out").exists()
    assert "DiffusionPipeline.from_pretrained" in anyquant("quantize us/sd out").stdout
    assert fetched(tmp_path, "sd") == needed.keys()
    assert (tmp_path / f"out/vae/{stem}.safetensors").read_bytes() == weights


def test_pytorch_files_are_fetched_where_there_are_no_safetensors(hub, python, tmp_path):
    script = "from anyquant_plugins.models.checkpoint.sources.source import find_source as f"
    script += "; f('us/old'); f('us/old-shards')"
    assert python("-c", script).returncode == 0
    assert fetched(tmp_path, "old") == {"config.json", "pytorch_model.bin"}
    assert fetched(tmp_path, "old-shards") == hub.repositories["old-shards"].keys()


@pytest.mark.parametrize(
    ("repository", "message"),
    [
        ("gated", "us/gated is gated: accept its terms"),
        ("unknown", "us/unknown is neither a local path nor a Hub model"),
        ("empty", "us/empty holds no .safetensors file and no pytorch_model.bin"),
        ("graphs", "name a file or folder that it has, such as us/graphs/onnx/model.onnx"),
        ("ggufs", "name a file or folder that it has, such as us/ggufs/tiny-Q8_0.gguf"),
        ("nested", "such as us/nested/a/b"),
        ("nested/c", "us/nested has no file or folder c"),
        ("broken", "its download failed"),
    ],
)
def test_a_model_that_cannot_be_had_is_explained(python, tmp_path, repository, message):
    failed = python("-m", "anyquant", "quantize", f"us/{repository}", "out")
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1), failed.stderr
    assert message in failed.stderr
    assert not (tmp_path / "out").exists()


def test_a_revision_is_fetched_and_then_needs_no_network(hub, anyquant):
    assert "old.weight" in anyquant("inspect us/tiny --revision v1").stdout
    assert "no branch, tag or commit 'v2'" in error_of(anyquant("inspect us/tiny --revision v2"))
    go_offline(hub)
    for revision in ("v1", OLDER):
        assert "old.weight" in anyquant(f"inspect us/tiny --revision {revision}").stdout
    assert "cannot be reached" in error_of(anyquant("inspect us/tiny"))


@pytest.mark.parametrize("flags", ["", "--dry-run", "--workers 1"])
def test_the_revision_is_what_is_quantized(anyquant, flags):
    if "workers" in flags:
        pytest.importorskip("distributed")
    result = anyquant(f"quantize us/tiny out --revision v1 --json {flags}")
    assert [layer["name"] for layer in json.loads(result.stdout)["layers"]] == ["old.weight"]


def test_a_subfolder_is_a_source(anyquant, tmp_path):
    planned = json.loads(anyquant("quantize us/nested/a/b/ out --dry-run --json").stdout)
    assert anyquant("quantize us/nested/a/b out").returncode == 0
    local = aq.quantize_checkpoint(tmp_path / "m", tmp_path / "local")
    assert contents(tmp_path / "out") == contents(tmp_path / "local")
    assert planned["output_bytes"] == local.output_bytes
    assert "config.json" not in fetched(tmp_path, "nested")


@pytest.mark.needs("onnx")
@pytest.mark.parametrize("location", ["weights.pb", "w" * 150])
def test_an_onnx_file_comes_with_its_external_data(hub, anyquant, tmp_path, location):
    import onnx

    weight = onnx.numpy_helper.from_array(np.eye(32, dtype=np.float32), "w")
    x, y = (onnx.helper.make_tensor_value_info(name, 1, [1, 32]) for name in "xy")
    node = onnx.helper.make_node("MatMul", ["x", "w"], ["y"])
    model = onnx.helper.make_model(onnx.helper.make_graph([node], "g", [x], [y], [weight]))
    (folder := tmp_path / "repository" / "onnx").mkdir(parents=True)
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location=location)
    hub.repositories["graphs"] |= contents(folder.parent)
    assert "1 tensors" in anyquant("inspect us/graphs/onnx/m.onnx").stdout
    assert fetched(tmp_path, "graphs") == {"config.json", "onnx/m.onnx", f"onnx/{location}"}


def test_a_slip_inside_a_local_folder_is_not_looked_up(anyquant, tmp_path):
    (tmp_path / "us" / "nested").mkdir(parents=True)
    assert "us/nested/a/b does not exist" in error_of(anyquant("inspect us/nested/a/b"))


@pytest.mark.parametrize("damage", ["cut", "blob gone", "link gone", "cut and link gone"])
def test_a_damaged_file_is_fetched_again(hub, anyquant, tmp_path, damage):
    expected = anyquant("inspect us/tiny").stdout
    shard = first_shard(tmp_path)
    if "cut" in damage:
        os.truncate(shard, 100)
    if "gone" in damage:
        (shard if "link" in damage else shard.resolve()).unlink()
    hub.sent.clear()
    result = anyquant("inspect us/tiny")
    assert (result.stdout, result.stderr) == (expected, "")
    assert shard.read_bytes() == hub.repositories["tiny"][shard.name]
    assert set(hub.sent) <= {shard.name}


def test_a_download_that_broke_off_is_refused_offline(hub, anyquant, tmp_path):
    assert "its download failed" in error_of(anyquant("inspect us/broken"))
    assert anyquant("inspect us/tiny").returncode == 0
    os.truncate(shard := first_shard(tmp_path), 100)
    go_offline(hub)
    assert "the Hub cannot be reached" in error_of(anyquant("quantize us/broken out"))
    assert f"missing or cut short: {shard.name}" in error_of(anyquant("quantize us/tiny out"))


def test_another_program_s_download_is_used_offline_with_a_warning(hub, python, anyquant, tmp_path):
    names = [path.name for path in (tmp_path / "m").iterdir()]
    download = (
        f"import huggingface_hub as hub; [hub.hf_hub_download('us/tiny', x) for x in {names}]"
    )
    assert python("-c", download).returncode == 0
    go_offline(hub)
    result = anyquant("inspect us/tiny")
    assert ("15 tensors" in result.stdout, result.stderr.count("warning")) == (True, 1)
    (shard := max(snapshot(tmp_path, "tiny").glob("model*.safetensors"))).unlink()
    assert shard.name in error_of(anyquant("inspect us/tiny"))


@pytest.mark.parametrize("code", ["ENOSPC", "EROFS"])
def test_an_unwritable_cache_costs_one_warning(hub, anyquant, tmp_path, code):
    (scratch := tmp_path / "scratch").mkdir()
    setup = refusing_writes(tmp_path / "cache", code) + f"tempfile.tempdir = {str(scratch)!r}"
    aq.quantize_checkpoint(tmp_path / "m", tmp_path / "local")

    def quantize(warnings):
        hub.sent.clear()
        result = anyquant("quantize us/tiny out", f"import tempfile\n{setup}")
        assert result.stderr.lower().count("warning") == warnings, result.stderr
        assert contents(tmp_path / "out") == contents(tmp_path / "local")
        assert not list(scratch.iterdir())
        shutil.rmtree(tmp_path / "out")

    quantize(warnings=1)
    assert anyquant("inspect us/tiny").returncode == 0
    quantize(warnings=0)
    (snapshot(tmp_path, "tiny") / "tokenizer.json").unlink()
    quantize(warnings=1)
    assert hub.sent == ["tokenizer.json"]


def test_two_processes_fill_and_mend_one_cache(hub, anyquant, tmp_path):
    for _ in range(2):
        hub.sent.clear()
        with ThreadPoolExecutor() as pool:
            results = list(pool.map(anyquant, ["inspect us/tiny"] * 2))
        assert [("15 tensors" in each.stdout, each.stderr) for each in results] == [(True, "")] * 2
        assert hub.sent.count(first_shard(tmp_path).name) == 1
        os.truncate(first_shard(tmp_path), 100)
