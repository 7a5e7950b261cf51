"""The help of ``quantize`` shows every flag once, and the usual ones first."""

import re

import typer

from anyquant_plugins.models.cli.commands import app


def flags_in(text):
    return re.findall(r"^  (--[\w-]+)", text, re.MULTILINE)


def test_every_flag_is_listed_once(command):
    parameters = typer.main.get_command(app).commands["quantize"].params
    flags = [name for parameter in parameters for name in parameter.opts if name[0] == "-"]
    assert sorted(flags_in(command("quantize --help").out)) == sorted([*flags, "--help"])


def test_the_usual_flags_come_first_in_a_short_group(command):
    first = flags_in(command("quantize --help").out.partition("Options:")[2].split("\n\n")[0])
    assert {"--runtime", "--max-loss", "--size", "--calibration"} <= set(first)
    assert len(first) <= 8
