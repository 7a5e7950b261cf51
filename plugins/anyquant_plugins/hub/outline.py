"""Writes a stand-in for a model, with its small files and its shards' headers, for a dry run."""

import json
import shutil
from pathlib import Path

import huggingface_hub as hub

import anyquant as aq
from anyquant.extend import read_object
from anyquant_plugins.hub.address import SAFETENSORS, Address
from anyquant_plugins.hub.cache import Snapshot


def write_outline(address: Address, snapshot: Snapshot, names: list[str], folder: Path) -> None:
    """Copy the small files, and write each shard as a sparse file that has only its header."""
    shards = [name for name in names if name.lower().endswith(SAFETENSORS)]
    small = [name for name in names if name not in shards] if shards else []
    snapshot.require(small)
    for name in [*small, *shards]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for name in small:
        shutil.copyfile(snapshot.folder / name, folder / name)
    config = folder / address.path / "config.json"
    if not shards or (config.exists() and read_object(config).get("quantization_config")):
        raise aq.CheckpointError(
            f"the headers of {address} are not enough to plan by; `anyquant inspect` downloads it"
        )
    for name in shards:
        _write_header(snapshot, name, folder / name)


def _write_header(snapshot: Snapshot, name: str, path: Path) -> None:
    found = hub.parse_safetensors_file_metadata(snapshot.repository, name, revision=snapshot.commit)
    header: dict[str, object] = {
        key: {"dtype": each.dtype, "shape": each.shape, "data_offsets": each.data_offsets}
        for key, each in found.tensors.items()
    }
    text = json.dumps({"__metadata__": found.metadata, **header}, separators=(",", ":")).encode()
    end = max((each.data_offsets[1] for each in found.tensors.values()), default=0)
    # Padding the header gives the file its true size, which counts if it is copied to the output.
    text = text.ljust((snapshot.sizes.get(name) or 0) - end - 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
