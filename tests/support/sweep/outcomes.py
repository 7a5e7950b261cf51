"""The file of expected outcomes. It lists each type that a plain from_pretrained does not load."""

from pathlib import Path

import pytest
import transformers as hf

PLAIN, OWN_FORMAT, REFUSED = "plain", "own format", "refused"
NOT_BUILDABLE, BROKEN = "not buildable", "broken"

FILE = Path(__file__).with_name("outcomes.txt")
HEADER = "# Types that are not listed are plain. Record with: SWEEP_RECORD=1 tox -e sweep"


def read_outcomes():
    """Return the version of transformers that was recorded, and each type's outcome and cause."""
    _, version, *lines = FILE.read_text(encoding="utf-8").splitlines()
    rows = (line.split(": ", 2) for line in lines)
    return version.split()[-1], {name: (kind, "".join(cause)) for name, kind, *cause in rows}


def record_outcomes(found, names):
    """Write the outcomes found. Types that did not run, or were broken, keep their lines."""
    outcomes = read_outcomes()[1] | {name: o for name, o in found.items() if o[0] != BROKEN}
    lines = [
        _line(name, kind, cause)
        for name, (kind, cause) in sorted(outcomes.items())
        if kind != PLAIN and name in names
    ]
    text = "\n".join([HEADER, f"# transformers {hf.__version__}", *lines, ""])
    FILE.write_text(text, encoding="utf-8")


def check_outcome(name, kind, cause):
    """Fail if a type's outcome is not the recorded one."""
    version, outcomes = read_outcomes()
    expected = outcomes.get(name, (PLAIN, ""))
    if version.split(".")[:2] == hf.__version__.split(".")[:2]:
        is_expected = (kind, cause) == expected
    else:
        # Another version has other types, builds other ones tiny, and names other tensors.
        is_comparable = name in outcomes and NOT_BUILDABLE not in (kind, expected[0])
        is_expected = not is_comparable or kind in (expected[0], PLAIN)
    if not is_expected:
        message = f"{_line(name, kind, cause)}\nbut {FILE.name} has {_line(name, *expected)}"
        pytest.fail(message, pytrace=False)


def _line(name, kind, cause):
    return ": ".join(filter(None, (name, kind, cause)))
