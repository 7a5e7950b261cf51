"""The manifest of the files that anyquant wrote in a folder. It never removes any others."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from anyquant.errors import AnyquantError
from anyquant.registry.entries import registry
from anyquant_plugins.models.checkpoint.sources.model_folder import MANIFEST
from anyquant_plugins.models.json_files import json_bytes, read_object

# Hashing every byte of the weights would take longer than quantizing them.
_SAMPLES, _SAMPLE_BYTES = 64, 2**18
_DIGITS = 32


def files_below(folder: Path) -> list[str]:
    """Return the relative path of every file in a folder and its subfolders."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def fingerprint(path: Path) -> str:
    """Return a file's size and hash. Above 16 MiB, only evenly spaced parts are hashed."""
    size, hashed = path.stat().st_size, hashlib.sha256()
    last_start = max(size, _SAMPLES * _SAMPLE_BYTES) - _SAMPLE_BYTES
    with path.open("rb") as file:
        for sample in range(_SAMPLES):
            file.seek(last_start * sample // (_SAMPLES - 1))
            hashed.update(file.read(_SAMPLE_BYTES))
    return f"{size}:{hashed.hexdigest()[:_DIGITS]}"


def write_manifest(path: Path, folder: Path, names: list[str]) -> None:
    """Record the named files of ``folder`` at ``path``."""
    path.write_bytes(_content({name: fingerprint(folder / name) for name in names}))


def manifest_size(sizes: Mapping[str, int]) -> int:
    """Return the length of the manifest of files that have these sizes."""
    return len(_content({name: f"{size}:{'0' * _DIGITS}" for name, size in sizes.items()}))


def _content(fingerprints: Mapping[str, str]) -> bytes:
    return json_bytes({"version": 1, "files": fingerprints})


def listed_files(manifest: Path) -> dict[str, object]:
    """Return the fingerprint of each file in a manifest. A damaged manifest lists none."""
    try:
        recorded = read_object(manifest).get("files")
    except AnyquantError:
        return {}
    return recorded if isinstance(recorded, dict) else {}


def unchanged_files(manifest: Path, folder: Path) -> list[str]:
    """Return the files in a manifest that are unchanged."""
    return [
        name
        for name, written in listed_files(manifest).items()
        if _is_file_within(folder, name) and fingerprint(folder / name) == written
    ]


def earlier_files(target: Path, folder: Path) -> list[str]:
    """Return the files of the earlier output at ``target``, by their paths within ``folder``.

    Single files have no manifest, nor have the folders that version 0.1.0 wrote. There, each
    exporter is asked whether it recognizes its own work.
    """
    if (target / MANIFEST).exists():
        return unchanged_files(target / MANIFEST, folder)
    names: list[str] = []
    for entry in registry().entries("exporters"):
        if target.is_dir() or target.suffix.lower() == f".{entry.name}":
            with suppress(AnyquantError):  # An unreadable file is not known to be ours.
                paths = entry.value.earlier_files(target)
                names += [path.relative_to(folder).as_posix() for path in paths]
    return [name for name in names if _is_file_within(folder, name)]


def _is_file_within(folder: Path, name: str) -> bool:
    """Return whether a name from an untrusted manifest stays in ``folder``, without links."""
    path = folder / name
    try:
        return path.is_file() and path.resolve() == path and path.is_relative_to(folder)
    except OSError:  # The name is too long for any file.
        return False
