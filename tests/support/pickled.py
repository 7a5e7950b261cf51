"""What an unpickled object computes, as JSON. Each release recorded its own answers with this.

``python pickled.py RELEASE GROUP`` prints the answers of a process in which pickle imports anyquant
first. For that reason, this module imports anyquant only inside its functions.
"""

import dataclasses
import enum
import gzip
import hashlib
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

from paths import FIXTURES

RELEASES = sorted(folder.name for folder in FIXTURES.glob("pickles-*"))


def sample(seed=0, shape=(2, 256)):
    """NumPy promises that RandomState's stream never changes."""
    return np.random.RandomState(seed).standard_normal(shape).astype(np.float32)


def digest(array):
    array = np.asarray(array)
    return f"{array.dtype}{list(array.shape)} {hashlib.sha256(array.tobytes()).hexdigest()[:16]}"


def behaviour(value, x=None):
    """Use an object through its public calls, and describe the results. This may change it."""
    import anyquant as aq

    x = sample(9) if x is None else x
    match value:
        case enum.Enum():
            return [type(value).__name__, value.name, value.value]
        case None | bool() | int() | float() | str():
            return value
        case list() | tuple():
            return [behaviour(item, x) for item in value]
        case dict():
            return {key: behaviour(item, x) for key, item in value.items()}
        case _ if hasattr(value, "__array__") and not isinstance(value, aq.QuantizedTensor):
            return digest(value)
    return [type(value).__name__, behaviour(_results(value, x), x)]


def _results(value, x):
    import anyquant as aq

    match value:
        case aq.Int() | aq.Float() | aq.PowerOfTwo() | aq.Codebook():
            codes = aq.encode(abs(x), value)
            return value.name, value.bits, value.max, codes, aq.decode(codes, value)
        case aq.Scheme():
            # The answers are those of minmax, which is not the default below 4 bits.
            method = "minmax" if value.element.bits < 4 and not value.preset else None
            return value.name, value.preset, aq.quantize(x, value, method=method).dequantize()
        case aq.Params():
            inner = value.scale_params, value.offset_params
            return value.scale, value.zero_point, value.offset, inner
        case aq.QuantizedTensor():
            stored = value.scheme.name, value.shape, value.dtype, value.nbytes, value.codes
            return stored, value.params, value.dequantize("float32")
        case aq.Recipe():
            return value.assign(["0.attention", "0.mlp.up", "0.mlp.down"], ["head"])
        case aq.Observer():
            before = value.name, value.options, value.samples, value.state_dict(), value.params()
            fresh = aq.observer(value.name, value.scheme, **value.options).update(x)
            merged = value.name != "moving_average" and fresh.merge(value).params()
            return before, merged, value.update(3 * x).params()
        case aq.FP8Quantizer():
            before = value.config, value.state_dict(), value.get_stats()
            return before, value.quantize(3 * x), value.quantize(x), value.get_stats()
        case aq.TensorQuantizer():
            return value.config, value.stats(), value.quantize(x), value.stats()
        case aq.ModelQuantizer():
            savings = value.estimate_memory_savings(100)
            return value.config, value.get_stats_summary(), savings, value.quantize_tensor(x, "a")
        case aq.PostTrainingQuantization():
            return value.calibration_method, value.quantize_tensor(x)
        case aq.Quantizer():
            return value.quantize_tensor(x, aq.QuantizationConfig())
        case aq.QuantizationParams():
            return _fields(value), value.quantize(x), value.dequantize(value.quantize(x))
        case aq.FP8Config():
            return _fields(value), aq.FP8Quantizer(value).quantize(x)
        case aq.QuantizerConfig():
            return _fields(value), aq.TensorQuantizer(value).quantize(x)
        case aq.QuantizationConfig():
            return _fields(value), aq.ModelQuantizer(value).quantize_tensor(x, "a")
        case BaseException():
            return str(value), [getattr(value, name, None) for name in ("count", "index", "rule")]
    return _fields(value)


def _fields(value):
    names = [field.name for field in dataclasses.fields(value)]
    return {name: getattr(value, name) for name in names if not name.startswith("_")}


def load(release, group):
    with gzip.open(FIXTURES / release / f"{group}.pickle.gz") as file:
        return pickle.load(file)


def recorded(release, group):
    return json.loads((FIXTURES / release / f"{group}.json").read_bytes())


def assert_agrees(found, expected, where=""):
    """Arrays must agree bit for bit. A dataclass may have gained fields since the release."""
    if isinstance(expected, dict):
        for key, item in expected.items():
            assert_agrees(found[key], item, f"{where}/{key}")
    elif isinstance(expected, list):
        for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            assert_agrees(ours, theirs, f"{where}/{index}")
    elif isinstance(expected, float):  # The order of a float32 sum depends on the processor.
        assert found == pytest.approx(expected, rel=1e-5), where
    else:
        assert found == expected, where


def in_fresh_process(script, *arguments):
    done = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "AnyquantWarning" not in done.stderr
    return json.loads(done.stdout)


if __name__ == "__main__":
    assert "anyquant" not in sys.modules
    print(json.dumps(behaviour(load(*sys.argv[1:]))))
