"""Runs Python where strangers' modules are installed as plugins."""

import os
import subprocess
import sys


def python_with_plugins(folder, *arguments, disabled="", **modules):
    """Each keyword is a module and an entry point of that name, with its source as the value."""
    info = folder / "strangers-1.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: strangers\nVersion: 1\n")
    points = "".join(f"{name} = {name}\n" for name in modules)
    (info / "entry_points.txt").write_text(f"[anyquant]\n{points}")
    for name, source in modules.items():
        (folder / f"{name}.py").write_text(source)
    env = {**os.environ, "PYTHONPATH": str(folder), "ANYQUANT_DISABLE_PLUGINS": disabled}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True)
