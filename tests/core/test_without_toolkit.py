"""The tensor library neither loads nor needs the toolkit for models."""

import pytest

from installed_plugins import python_with_plugins

QUANTIZE = "import sys, numpy as np, anyquant as aq; q = aq.quantize(np.ones(8, 'f'), 'int8'); "


@pytest.mark.needs("anyquant_plugins.models")
def test_quantizing_imports_only_the_table_of_the_toolkit(tmp_path):
    script = f"{QUANTIZE}print(*(name for name in sys.modules if '_plugins.models' in name))"
    imported = python_with_plugins(tmp_path, "-c", script).stdout.split()
    assert set(imported) == {"anyquant_plugins.models", "anyquant_plugins.models.hookspecs"}


@pytest.mark.parametrize(
    ("missing", "call", "message"),
    [
        ("anyquant_plugins.models", "aq.quantize_model", "PluginError: anyquant.quantize_model "
         "needs anyquant_plugins.models"),
        ("anyquant_plugins.models", "aq.extend.Exporter", "PluginError: anyquant.extend.Exporter "
         "needs anyquant_plugins.models"),
        ("anyquant_plugins.models", "aq.quantize(q.dequantize(), 'int8', method='gptq')",
         "OptionError: unknown method 'gptq'"),
        ("chardet", "open('r.toml', 'w').close(); aq.Recipe.load('r.toml')",
         "PluginError: reading the text file r.toml needs chardet, which is not installed"),
    ],
)  # fmt: skip
def test_what_is_not_installed_is_named(tmp_path, missing, call, message):
    script = f"import sys; sys.modules[{missing!r}] = None; import anyquant.extend; "
    script += f"{QUANTIZE}aq.save('q.safetensors', dict(q=q)); aq.load('q.safetensors'); {call}"
    assert message in python_with_plugins(tmp_path, "-c", script).stderr.splitlines()[-1]
