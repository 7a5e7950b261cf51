"""Fuzz one parser with atheris: ``python tests/support/fuzz/run.py TARGET [libFuzzer's flags]``."""

import sys
import tempfile
import warnings
from pathlib import Path

import atheris

sys.path[0] = str(Path(__file__).parents[1])
with atheris.instrument_imports(include=["anyquant", "anyquant_plugins", "fuzz", "tomllib"]):
    import anyquant as aq
    from fuzz.targets import TARGETS, is_accepted

    aq.get_scheme("int8")  # loads the plugins
    import anyquant_plugins.models.formats.compressed_tensors.reader
    import anyquant_plugins.models.formats.onnx.writer  # noqa: F401

if len(sys.argv) < 2 or (target := sys.argv.pop(1)) not in TARGETS:
    sys.exit(f"name a target: {', '.join(TARGETS)}")
warnings.simplefilter("ignore", aq.AnyquantWarning)
limits = ["-max_len=200", "-len_control=0", "-timeout=20", "-rss_limit_mb=1500"]
with tempfile.TemporaryDirectory() as folder:
    atheris.Setup(
        [sys.argv[0], *limits, *sys.argv[1:]], lambda data: is_accepted(target, data, Path(folder))
    )
    atheris.Fuzz()
