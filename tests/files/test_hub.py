"""The real Hub client against a small Hub on loopback. It reads its settings when imported."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

import anyquant as aq
from samples import write_sharded_model

COMMIT = "a" * 40
SHARDS = ["pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin"]


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        _, repository, *rest = f"{path}/".removeprefix("/api/models")[1:].split("/")
        if (files := self.server.repositories.get(repository)) is None:
            return self.reply(401, error="RepoNotFound")
        if rest[0] == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in files.items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if rest[0] != "resolve":
            siblings = [{"rfilename": name} for name in files]
            info = {"id": f"us/{repository}", "sha": COMMIT, "siblings": siblings}
            return self.reply(200, json.dumps(info).encode())
        if repository == "gated":
            return self.reply(403, error="GatedRepo")
        if (repository, rest[2]) == ("broken", "tokenizer.json"):
            return self.reply(400)
        if span := self.headers.get("Range"):
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            return self.reply(206, files[rest[2]][first : last + 1])
        return self.reply(200, files[rest[2]])

    do_HEAD = do_GET

    def reply(self, status, body=b"", error=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": digest(body), "X-Repo-Commit": COMMIT}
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
    }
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
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "no_proxy": "127.0.0.1",
    }

    def run(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, env=settings, cwd=tmp_path, capture_output=True, text=True)

    return run


def fetched(tmp_path, repository):
    snapshot = tmp_path / "cache" / f"models--us--{repository}" / "snapshots" / COMMIT
    return {path.name for path in snapshot.iterdir()}


def test_a_model_is_fetched_once_and_then_needs_no_network(hub, python, tmp_path):
    assert "15 tensors" in python("-m", "anyquant", "inspect", "us/tiny").stdout
    assert fetched(tmp_path, "tiny") == {path.name for path in (tmp_path / "m").iterdir()}
    hub.shutdown()
    hub.server_close()
    assert "15 tensors" in python("-m", "anyquant", "inspect", "us/tiny").stdout
    failed = python("-m", "anyquant", "inspect", "us/old")
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1)
    assert "us/old is not a local path, and the Hub cannot be reached" in failed.stderr


def test_a_dry_run_fetches_no_weights(hub, python, tmp_path):
    result = python("-m", "anyquant", "quantize", "us/tiny", "out", "--dry-run", "--json")
    local = aq.quantize_checkpoint(tmp_path / "m", tmp_path / "out")
    assert json.loads(result.stdout)["output_bytes"] == local.output_bytes
    assert not any(name.endswith(".safetensors") for name in fetched(tmp_path, "tiny"))


def test_pytorch_files_are_fetched_where_there_are_no_safetensors(hub, python, tmp_path):
    script = "from anyquant.checkpoint.hub import download as d; d('us/old'); d('us/old-shards')"
    assert python("-c", script).returncode == 0
    assert fetched(tmp_path, "old") == {"config.json", "pytorch_model.bin"}
    assert fetched(tmp_path, "old-shards") == hub.repositories["old-shards"].keys()


@pytest.mark.parametrize(
    ("repository", "message"),
    [
        ("gated", "us/gated is gated: accept its terms"),
        ("unknown", "us/unknown is neither a local path nor a Hub model"),
        ("empty", "us/empty holds no .safetensors file and no pytorch_model.bin"),
        ("broken", "its download failed"),
    ],
)
def test_a_model_that_cannot_be_had_is_explained(python, tmp_path, repository, message):
    failed = python("-m", "anyquant", "quantize", f"us/{repository}", "out")
    assert (failed.returncode, failed.stderr.count("\n")) == (1, 1), failed.stderr
    assert message in failed.stderr
    assert not (tmp_path / "out").exists()
