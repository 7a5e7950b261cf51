"""The core knows no model library's names. It asks plugins, and a stranger's count as ours do."""

import re
from pathlib import Path

import numpy as np
import pytest

import anyquant as aq
from anyquant import extend as ax
from anyquant.registry.entries import registry
from anyquant.registry.run_time import RUN_TIME
from samples import weights, write_model


class House(ax.Conventions):
    def tensor_roles(self, tensors, config):
        return {name: ax.Role.ROUTER for name in tensors if "switch" in name}

    def fused_layer(self, weight):
        return "pair" if weight.startswith(("left", "right")) else None


@pytest.fixture
def model(tmp_path):
    aq.register("conventions", "house", House())
    x = weights((16, 32))
    names = ["left", "right", "other", "switch", "lm_head"]
    tensors = {f"{name}.weight": x * np.float32(1 + n) for n, name in enumerate(names)}
    yield write_model(tmp_path / "model", tensors)
    registry().remove(RUN_TIME)


def test_a_plugins_names_count_beside_the_bundled_ones(model, tmp_path):
    report = aq.quantize_checkpoint(model, tmp_path / "out", "nvfp4", format="anyquant")
    assert report.skipped == {"switch.weight": "router", "lm_head.weight": "output head"}
    written = aq.load(tmp_path / "out")
    left, right, other = (
        written[f"{name}.weight"].parts["scale"].scale for name in ("left", "right", "other")
    )
    assert left == right != other


@pytest.mark.parametrize(("pattern", "is_kept"), [("switch", False), ("*", True)])
def test_only_a_rule_meant_for_a_router_reaches_it(model, tmp_path, pattern, is_kept):
    recipe = aq.Recipe("int4-g16", {pattern: "int8-row"})
    report = aq.quantize_checkpoint(model, tmp_path / "out", recipe, format="anyquant")
    assert ("switch.weight" in report.skipped) == is_kept


def test_the_core_spells_no_layer_name_or_chat_field():
    known = re.compile(r"[qkvo]_proj|embed_tokens|c_attn|chat_template|tie_word|vLLM|huggingface")
    sources = Path(aq.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if known.search(path.read_text("utf-8"))] == []
