"""Runs mypy on a user's script."""

import os
import re
import subprocess
import sys


def check_types(script, python, folder):
    """Each comment in the script is the type or the error that mypy must report for its line."""
    (folder / "user.py").write_text(script)
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", python, "user.py"]
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(mypy, cwd=folder, env=clean, capture_output=True, text=True)
    printed = done.stdout + done.stderr
    assert done.returncode == 1, printed
    found = re.findall(r'Revealed type is "(?:\w+\.)*(.*)"$|error: .*\[(.*)\]$', printed, re.M)
    assert ["".join(pair) for pair in found] == re.findall(r"  # (.*)", script), printed
