"""The checks that a scheme must pass, whichever format, codec or transform it is built from."""

from pathlib import Path
from tempfile import TemporaryDirectory

from anyquant.methods.lookup import without_search
from anyquant.ops.quantization import quantize
from anyquant.scheme import Scheme
from anyquant.storage.loading import load
from anyquant.storage.saving import save
from anyquant.testing import rules, samples
from anyquant.testing.rules import require, require_same, rule


def check_scheme(scheme: Scheme, width: int, backend: str, subject: str) -> None:
    for case, x in samples.hard_cases(width).items():
        with rule("finite in, finite out", f"{subject} on {case}"):
            q = quantize(x, scheme, backend=backend)
            rules.require_finite(q.dequantize(backend=backend), x)
        with rule("same bits as the reference", f"{subject} on {case} on {backend}"):
            if exact := without_search(scheme):
                q = quantize(x, scheme, backend=backend, **exact)
            expected = quantize(x, scheme, backend="reference", **exact)
            rules.require_same_tensor(q, expected)
            values = expected.dequantize(backend="reference")
            require_same(q.dequantize(backend=backend), values, "the decoded array")
    with rule("save and load", subject), TemporaryDirectory() as folder:
        save(Path(folder, "q.safetensors"), {"q": q})
        loaded = load(Path(folder, "q.safetensors"), backend="numpy")["q"]
        require(loaded.scheme == scheme, f"{scheme} was loaded as another {loaded.scheme}")
        rules.require_same_tensor(loaded, q)
