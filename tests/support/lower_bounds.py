"""Install the project with its dependencies at exactly the lower bounds of pyproject.toml.

``python tests/support/lower_bounds.py`` pins the required dependencies. Given names of extras, it
pins those of the extras, and takes the oldest required dependencies that they allow.
"""

import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def requirements_of(extras):
    """Yield what the extras require, following those that name other extras."""
    for extra in extras:
        for requirement in map(Requirement, PROJECT["optional-dependencies"][extra]):
            if requirement.name == PROJECT["name"]:
                yield from requirements_of(requirement.extras)
            else:
                yield requirement


def pinned(requirement):
    """Turn ``name[extra]>=1.2,<2`` into ``name[extra]==1.2``."""
    bounds = [each.version for each in requirement.specifier if each.operator == ">="]
    if len(bounds) != 1:
        raise ValueError(f"the requirement {requirement} needs one lower bound, written with >=")
    return str(requirement).replace(str(requirement.specifier), f"=={bounds[0]}", 1)


def install(extras):
    required = PROJECT["dependencies"]
    exact = requirements_of(extras) if extras else map(Requirement, required)
    # uv unpacks the several gigabytes of PyTorch's CUDA build much faster than pip does.
    command = [sys.executable, "-m", "uv", "pip", "install", "--resolution", "lowest-direct"]
    subprocess.run([*command, "--editable", ROOT, *required, *map(pinned, exact)], check=True)


if __name__ == "__main__":
    install(sys.argv[1:])
