"""Taking examples out of the manual, and running them."""

import re
import shlex

from typer.testing import CliRunner

from anyquant_plugins.models.cli.commands import app
from paths import ROOT

DOCS = ROOT / "docs"


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def sections(page):
    _, *parts = re.split(r"^## (.*)\n", (DOCS / page).read_text(encoding="utf-8"), flags=re.M)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def migrations(peer):
    """The rows of a peer's table: its call, ours, and what is said of the results."""
    lines = [line for line in sections("migrating.md")[peer].splitlines() if line.startswith("|")]
    assert lines[2:]
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines[2:]]


def run_examples(examples, title):
    names = {"__name__": "manual"}
    for number, example in enumerate(examples, 1):
        exec(compile(example, f"{title}, example {number}", "exec"), names)


def run_command(line):
    """With few and short windows, if it reads text."""
    program, *arguments = shlex.split(line)
    assert program == "anyquant"
    brief = ["--samples", "4", "--seq-len", "32"] if ".txt" in line else []
    result = CliRunner().invoke(app, arguments + brief, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout
