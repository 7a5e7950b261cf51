"""Every "yes" in the table of docs/backends.md has a test that runs on that library."""

import ast

import pytest

from libraries import LIBRARIES
from manual import DOCS, ROOT

SECTION = (DOCS / "backends.md").read_text("utf-8").split("## Features by library")[1]
HEADER, _, *ROWS = [
    [cell.strip() for cell in line.strip("|").split("|")]
    for line in SECTION.split("\n## ")[0].splitlines()
    if line.startswith("|")
]
FOLDERS = {"pytorch": "torch", "jax_only": "jax", "dask_only": "dask", "cuda": "cupy"}


def libraries_of(test):
    """The libraries that the test ``folder/file.py::name`` runs on. It must exist."""
    path, name = test.split("::")
    source = (ROOT / "tests" / path).read_text("utf-8")
    functions = [node for node in ast.parse(source).body if getattr(node, "name", "") == name]
    assert functions, f"{path} has no {name}"
    (function,) = functions
    if "xp" not in [argument.arg for argument in function.args.args]:
        return {FOLDERS.get(path.split("/")[0], "numpy")}
    marks = [line for line in source.splitlines() if line.startswith("pytestmark")]
    text = " ".join([*marks, ast.unparse(function)])
    return {
        name
        for name, library in LIBRARIES.items()
        if not ("mark.eager" in text and library.lazy)
        and not ("mark.in_place" in text and not library.assignable)
        and not ("not xp.defers" in text and not library.defers)
    }


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0])
def test_every_yes_is_a_test(row):
    claimed = {name.lower() for name, cell in zip(HEADER, row, strict=True) if cell == "yes"}
    tested = set().union(*(libraries_of(test.strip(" `")) for test in row[-1].split(",")))
    assert set(row[1:-1]) <= {"yes", "no", ""}
    assert claimed
    assert claimed <= tested
