"""No command destroys a user's file, or publishes one that is not the model's."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.local_paths import has_local_path
from anyquant_plugins.models.cli.commands import app
from lora_files import write_adapter
from samples import write_model

OPTIONS = {"scheme": "int8-row", "method": "minmax"}
PRIVATE = [
    *("token.txt", "secrets.json", "train.py", "trainer_state.json", "calibration.txt"),
    *("api_tokens.json", "wandb_config.json", "license_key.txt", "churn.model"),
]


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def bytes_below(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)))


@pytest.mark.parametrize("beside", ["model", "adapter", "model/1_Pooling"])
def test_private_files_are_listed_and_not_copied(model, out, tmp_path, beside):
    fill(model, {"modules.json": [{"path": "1_Pooling"}], "1_Pooling/config.json": {}})
    adapter = write_adapter(tmp_path / "adapter")
    fill(tmp_path / beside, dict.fromkeys(PRIVATE, '"hunter2"'))
    notices = aq.quantize_checkpoint(model, out, adapter=adapter, **OPTIONS).notices
    assert not any(b"hunter2" in content for content in bytes_below(out).values())
    assert all(name in " ".join(notices) for name in PRIVATE)


def test_the_files_that_the_config_names_are_copied(tmp_path, out):
    auto_map = {"AutoModel": "modeling_x.XModel"}
    model = write_model(tmp_path / "model", auto_map=auto_map, train_file="train.json")
    needed = {
        "modeling_x.py": "from .layers import Block\nfrom . import rope\n",
        "layers.py": "from .modeling_x import XModel\n",
        "rope.py": "",
        "tokenizer_config.json": {
            "auto_map": {"AutoTokenizer": ["us/x--words.XTokenizer", None]},
            "fast_tokenizer_files": ["tokenizer.4.0.json"],
        },
        "tokenizer.4.0.json": {},
        "words.py": "FILES = {'vocab_file': 'ice_text.model'}\n",
        "ice_text.model": "",
        "modules.json": [{"path": "", "type": "custom_st.Transformer"}],
        "custom_st.py": "",
        "LICENSE-2.0.txt": "",
    }
    fill(model, needed | {"train.json": [], "train.py": "from .layers import Block\n"})
    aq.quantize_checkpoint(model, out, format="anyquant", **OPTIONS)
    own = {"anyquant.safetensors", "tokenizer.json", "config.json", ".anyquant-files.json"}
    assert bytes_below(out).keys() == needed.keys() | own


@pytest.mark.parametrize(
    "place", ["/home/ada/runs/7", "C:\\Users\\ada\\7", "~/ada/7", "../ada/7", "\\\\ada\\share\\7"]
)
def test_no_config_keeps_a_local_path(tmp_path, out, place):
    texts = {"id2label": {"0": "/m/0bt9lr"}, "eos_token": "/a/b", "url": "https://a.org/b/c"}
    paths = {"_name_or_path": place, "tokenizer_file": f"{place}/tokenizer.json", "tower": place}
    paths["labels_dir"] = place
    model = write_model(tmp_path / "model", **paths, **texts, part={"_name_or_path": "us/part"})
    fill(model, dict.fromkeys(["tokenizer_config.json", "generation_config.json"], paths | texts))
    aq.quantize_checkpoint(model, out, **OPTIONS)
    written = bytes_below(out)
    assert not any(str(tmp_path).encode() in content for content in written.values())
    for name in ("tokenizer_config.json", "generation_config.json"):
        assert json.loads(written[name]) == texts | {"tower": "7", "labels_dir": "7"}
    config = json.loads(written["config.json"])
    assert (texts | {"tower": "7", "part": {"_name_or_path": "us/part"}}).items() <= config.items()
    assert b"ada" not in written["config.json"]
    assert has_local_path(f'File "{place}", line 3')


@pytest.mark.needs("onnx")
def test_an_onnx_output_loses_only_the_remarks_with_paths(tmp_path):
    import onnx

    weight = onnx.numpy_helper.from_array(np.eye(64, dtype=np.float32), "w")
    x, y = (onnx.helper.make_tensor_value_info(name, 1, [1, 64]) for name in "xy")
    nodes = [
        onnx.helper.make_node("MatMul", ["x", "w"], ["z"]),
        onnx.helper.make_node("Relu", ["z"], ["y"], doc_string="/home/ada/net.py(3): forward"),
    ]
    graph = onnx.helper.make_graph(nodes, "g", [x], [y], [weight])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)])
    onnx.helper.set_model_props(model, {"description": "on /home/ada/a.yaml", "stride": "32"})
    onnx.save(model, tmp_path / "a.onnx", save_as_external_data=True, location="data.onnx")
    aq.quantize_checkpoint(tmp_path / "a.onnx", tmp_path / "b.onnx", **OPTIONS)
    written, before = (tmp_path / "b.onnx").read_bytes(), bytes_below(tmp_path)
    assert (b"/home/ada" in written, b"stride" in written) == (False, True)
    with pytest.raises(aq.OptionError, match="is an input"):
        aq.quantize_checkpoint(tmp_path / "a.onnx", tmp_path / "data.onnx", force=True, **OPTIONS)
    assert bytes_below(tmp_path) == before


@pytest.mark.needs("matplotlib", "jinja2")
def test_a_report_needs_force_and_names_no_folder(model, out, tmp_path):
    aq.quantize_checkpoint(model, out, **OPTIONS)
    (page := tmp_path / "report.html").write_text("mine")
    assert "pass --force" in command("compare", model, out, "--html", page).output
    assert page.read_text() == "mine"
    assert command("compare", model, out, "--html", page, "--force").exit_code == 0
    assert "<h1>model</h1>" in page.read_text(encoding="utf-8")
    assert tmp_path.name not in page.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["recipe.toml", "link.toml", "config.toml", "model/config.json"])
def test_a_saved_recipe_replaces_no_input(model, out, tmp_path, name):
    (recipe := tmp_path / "recipe.toml").write_text('scheme = "int4-g32"')
    (tmp_path / "link.toml").symlink_to(recipe)
    (tmp_path / "config.toml").symlink_to(model / "config.json")
    before = bytes_below(tmp_path)
    flags = ["--size", "90kB", "--recipe", recipe, "--save-recipe", tmp_path / name, "--force"]
    result = command("quantize", model, out, *flags)
    assert "is an input" in result.output or "replaces only .toml" in result.output
    assert bytes_below(tmp_path) == before


@pytest.mark.parametrize("name", ["recipe.safetensors", "link.safetensors"])
def test_an_output_does_not_replace_its_recipe(model, tmp_path, name):
    (recipe := tmp_path / "recipe.safetensors").write_text('scheme = "int8-row"')
    (tmp_path / "link.safetensors").symlink_to(recipe)
    flags = ["--format", "anyquant", "--force"]
    result = command("quantize", model, tmp_path / name, "--recipe", recipe, *flags)
    assert "is an input" in result.output
    assert recipe.read_text() == 'scheme = "int8-row"'


def test_an_output_does_not_replace_a_file_that_a_needed_subfolder_links_to(model, out):
    fill(out, {"config.json": {"mine": 1}})
    fill(model, {"modules.json": [{"path": "1_Pooling"}]})
    (model / "1_Pooling").mkdir()
    (model / "1_Pooling" / "config.json").symlink_to(out / "config.json")
    with pytest.raises(aq.OptionError, match="is an input"):
        aq.quantize_checkpoint(model, out, force=True, **OPTIONS)
    assert bytes_below(out) == {"config.json": b'{"mine": 1}'}


def test_an_unfinished_run_of_another_version_is_not_resumed(model, out, monkeypatch):
    def interrupt(name, done, total):
        if done > total // 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr("importlib.metadata.version", lambda _: "0.1.0")
        aq.quantize_checkpoint(model, out, progress=interrupt, **OPTIONS)
    with pytest.raises(aq.OutputExistsError, match="differs in: anyquant version;"):
        aq.quantize_checkpoint(model, out, **OPTIONS)
