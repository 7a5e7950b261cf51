"""Parses the names of repositories, folders and files on the Hub."""

import re
from dataclasses import dataclass
from pathlib import Path

from anyquant_plugins.models.checkpoint.sources.model_folder import WEIGHTS

_REPOSITORY = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
SINGLE_FILE_SUFFIXES = (".onnx", ".gguf", ".npz", ".npy", ".pt", ".pth")
WEIGHT_SUFFIXES = (WEIGHTS, ".bin", *SINGLE_FILE_SUFFIXES)


@dataclass(frozen=True)
class Address:
    """A repository, and the path of a folder or a file in it. The top folder's path is empty.

    With ``is_pipeline``, the folder stands for all the components of the pipeline in it.
    """

    repository: str
    path: str
    revision: str
    is_pipeline: bool = False

    @property
    def prefix(self) -> str:
        """What the paths of the folder's files start with."""
        return f"{self.path}/" if self.path else ""

    def __str__(self) -> str:
        return f"{self.repository}/{self.path}" if self.path else self.repository


def parse_address(name: str, revision: str | None) -> Address | None:
    """Parse ``owner/name[/path]``, or return None if the name looks like a mistyped local path."""
    parts = name.split("/")
    repository, path = "/".join(parts[:2]), "/".join(parts[2:]).removesuffix("/")
    if not _REPOSITORY.fullmatch(repository):
        return None
    if len(parts) > 2:
        if {"", ".", ".."} & set(path.split("/")) or Path(repository).exists():
            return None
    elif name.lower().endswith((*WEIGHT_SUFFIXES, ".json")):
        return None
    return Address(repository, path, revision or "main")
