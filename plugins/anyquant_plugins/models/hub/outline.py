"""Writes stand-ins for a model's shards, with only their headers, for a dry run."""

import huggingface_hub as hub

import anyquant as aq
from anyquant.storage.json_text import read_object
from anyquant_plugins.models.hub.address import SAFETENSORS, Address
from anyquant_plugins.models.hub.snapshot import Snapshot, get

_LENGTH_BYTES = 8
_LARGEST_HEADER = 10**8


def write_outline(address: Address, snapshot: Snapshot, lacking: list[str]) -> None:
    """Write each lacking shard as a sparse file. The snapshot must be in a temporary cache."""
    config = snapshot.folder / address.path / "config.json"
    is_quantized = config.exists() and read_object(config).get("quantization_config")
    if is_quantized or not any(name.lower().endswith(SAFETENSORS) for name in lacking):
        raise aq.CheckpointError(
            f"the headers of {address} are not enough to plan by; `anyquant inspect` downloads it"
        )
    for name in lacking:
        url = hub.hf_hub_url(snapshot.repository, name, revision=snapshot.commit)
        (path := snapshot.folder / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            if name.lower().endswith(SAFETENSORS):
                length = int.from_bytes(_start(url, _LENGTH_BYTES), "little")
                file.write(_start(url, _LENGTH_BYTES + min(length, _LARGEST_HEADER)))
            file.truncate(snapshot.sizes[name])


def _start(url: str, size: int) -> bytes:
    return bytes(get(url, Range=f"bytes=0-{size - 1}").content[:size])
