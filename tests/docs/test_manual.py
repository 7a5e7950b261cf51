"""The manual's examples that need no Torch, each page's in order and in an empty folder."""

import re
import shlex

import numpy as np
import onnx
import onnxruntime
import pytest
import typer

import anyquant as aq
from anyquant_plugins.models.cli.commands import app
from manual import DOCS, ROOT, blocks, migrations, run_command, run_examples

pytestmark = pytest.mark.needs("onnx", "onnxruntime")

PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
GRAPH = """
<ir_version: 10, opset_import: ["": 21]>
layers (float[N, 64] x) => (float[N, 64] y) { h = MatMul(x, first)  y = MatMul(h, second) }
"""


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def examples(page):
    return blocks(page.read_text(encoding="utf-8"), "python")


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(examples(page), page.name)


@pytest.mark.parametrize("call", [ours for _, ours, _ in migrations("ONNX Runtime")])
def test_counterparts_of_onnx_runtime(call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, first, second = np.random.default_rng(0).standard_normal((3, 64, 64), np.float32)
    if call.startswith("aq."):
        assert aq.error(x, eval(call, {"aq": aq, "x": x})).sqnr_db > 30
        return
    model = onnx.parser.parse_model(GRAPH)
    for name, weight in {"first": first, "second": second}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, "model.onnx")
    np.savez("inputs.npz", x=x)
    run_command(call)
    (y,) = onnxruntime.InferenceSession("out.onnx").run(None, {"x": x})
    assert 15 < aq.error(x @ first @ second, y).sqnr_db < 60


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_have_valid_flags(page):
    script = "".join(blocks(page.read_text(encoding="utf-8"), "sh")).replace("\\\n", "")
    commands = typer.main.get_command(app).commands
    for name, rest in re.findall(r"(?:^|bin/|-m )anyquant (\w+)(.*)", script, re.M):
        commands[name].make_context(name, shlex.split(rest, comments=True))


def test_ci_runs_the_readme_s_test_command():
    lines = (ROOT / ".ci" / "run").read_text().splitlines()
    (command,) = [line for line in lines if line.endswith("tox -p")]
    assert command in (ROOT / "README.md").read_text(encoding="utf-8").splitlines()
