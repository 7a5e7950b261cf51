"""Every model type of transformers is quantized with the defaults, and then loads or is refused.

`-k "[bert]"` selects one type. SWEEP_CACHE names a folder that keeps the float models between runs.
SWEEP_RECORD=1 writes the outcomes to outcomes.txt, and SWEEP_TRACEBACK=1 raises the first error of
a broken type in place of a list of them all.
"""

import gc
import os
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

import anyquant as aq
from sweep.checks import Reference
from sweep.outcomes import (
    BROKEN,
    NOT_BUILDABLE,
    OWN_FORMAT,
    PLAIN,
    REFUSED,
    check_outcome,
    record_outcomes,
)
from sweep.tiny_architectures import NAMES, NotBuildableError, describe, tiny

pytestmark = [
    pytest.mark.needs("torch", "transformers"),
    pytest.mark.sweep,
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"),
]

RECORDING = os.environ.get("SWEEP_RECORD") == "1"
MUST_BUILD = {
    *("bart", "bert", "clip", "deepseek_v3", "dinov2", "dinov2-swiglu", "gpt2", "gpt_oss"),
    *("llama4_text", "llava", "mamba", "mixtral", "modernbert", "nomic_bert", "qwen3_5"),
    *("qwen3_moe", "resnet", "t5", "t5-gated", "vit", "wav2vec2", "whisper"),
}


@pytest.fixture(scope="module")
def found():
    """The outcome and its cause for each type that has run."""
    outcomes = {}
    yield outcomes
    gc.unfreeze()
    if RECORDING:
        record_outcomes(outcomes, NAMES)


@pytest.fixture
def scratch():
    """A folder that goes after each case, as do the models, which hold reference cycles."""
    with TemporaryDirectory() as folder:
        yield Path(folder)
    gc.collect()
    gc.freeze()  # What survives is imported code, which later collections need not walk again.


@contextmanager
def noting(step, problems):
    try:
        yield
    except Exception as error:
        if os.environ.get("SWEEP_TRACEBACK") == "1":
            raise
        problems.append(f"{step}: {describe(error)}")


def sweep(model, scratch):
    """Quantize a tiny model and check the output. Return the outcome and its cause."""
    output, problems = scratch / "out", []
    with noting("quantize_checkpoint", problems):
        try:
            report = aq.quantize_checkpoint(model.folder, output)
        except aq.AnyquantError as error:
            message = str(error).replace(str(model.folder), "SOURCE").replace(str(output), "OUTPUT")
            return REFUSED, " ".join(message.split())
    if not problems:
        with noting("reference", problems):
            reference = Reference(model, output, scratch / "decoded")
    if problems:
        return BROKEN, problems[0]
    is_plain = report.format == "compressed-tensors"
    with noting("decoding", problems):
        reference.check_decoding()
    if is_plain:
        with noting("from_pretrained", problems):
            reference.check_from_pretrained()
    if is_plain and model.prompt is not None:
        with noting("generate", problems):
            reference.check_generate()
    with noting("load_pretrained", problems):
        reference.check_load_pretrained()
    if problems:
        return BROKEN, "\n".join(problems)
    return PLAIN if is_plain else OWN_FORMAT, ""


@pytest.mark.parametrize("name", NAMES)
def test_type(name, found, scratch):
    found[name] = BROKEN, ""
    try:
        model = tiny(name, scratch)
    except NotBuildableError as error:
        found[name] = NOT_BUILDABLE, ""
        if name in MUST_BUILD:
            raise
        if not RECORDING:
            check_outcome(name, *found[name])
        pytest.skip(f"not buildable: {error}")
    kind, cause = found[name] = sweep(model, scratch)
    if kind == BROKEN:
        pytest.fail("\n".join(f"{name}: {line}" for line in cause.splitlines()), pytrace=False)
    if not RECORDING:
        check_outcome(name, kind, cause)


@pytest.fixture
def counts(found):
    """The number of built types with each outcome."""
    if len(found) < len(NAMES):
        pytest.skip("the counts need every type to have run in this process")
    return Counter(kind for kind, _ in found.values() if kind != NOT_BUILDABLE)


def test_most_types_are_built(counts, capsys):
    with capsys.disabled():
        print(f"\n{counts.total()} of {len(NAMES)} types were built: {dict(counts)}")
    assert counts.total() >= 330


@pytest.mark.xfail(strict=True, reason="outcomes.txt lists the types that need our own format")
def test_most_types_load_by_a_plain_from_pretrained(counts):
    assert counts[PLAIN] >= 0.85 * counts.total()
