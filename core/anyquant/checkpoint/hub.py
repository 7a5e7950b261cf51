"""Fetching a model from the Hugging Face Hub."""

import glob
import json
import re
import shutil
from pathlib import Path

from anyquant.checkpoint import files
from anyquant.errors import AnyquantError, CheckpointError, FileAccessError, SourceNotFoundError
from anyquant.storage.json_text import read_object

_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (files.WEIGHTS, ".gguf", ".onnx", ".npz", ".npy", ".bin", ".pt", ".pth", ".json")
_PATIENCE = 30  # seconds
_PYTORCH = "pytorch_model.bin"
_PYTORCH_INDEX = "pytorch_model.bin.index.json"


def is_hub_id(text: str) -> bool:
    return _ID.fullmatch(text) is not None and not text.lower().endswith(_FILE_SUFFIXES)


def download(model: str, outline: Path | None = None) -> Path:
    """A folder in the Hub's cache with the weights and the side files, and nothing else.

    Given an empty ``outline`` folder, weights that are not cached yet are only outlined there.
    """
    import huggingface_hub as hub
    from huggingface_hub import errors

    names = None
    try:
        # Without a network, list_repo_files would first retry for half a minute.
        listed = hub.model_info(model, timeout=_PATIENCE).siblings or []
        names = [each.rfilename for each in listed if "/" not in each.rfilename]
        sides, weights = list(filter(files.is_side_file, names)), _weights(model, names)
        absent = [n for n in weights if not isinstance(hub.try_to_load_from_cache(model, n), str)]
        if outline is not None and absent:
            return _outlined(model, sides, list(dict.fromkeys(weights)), outline)
        patterns = [glob.escape(name) for name in dict.fromkeys([*sides, *weights])]
        return Path(hub.snapshot_download(model, allow_patterns=patterns))
    except AnyquantError:
        raise
    except errors.GatedRepoError as error:
        raise FileAccessError(
            f"{model} is gated: accept its terms on the Hub, then run `hf auth login`"
        ) from error
    except Exception as error:  # which HTTP library's errors these are varies by release
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            raise SourceNotFoundError(
                f"{model} is neither a local path nor a Hub model that you can read"
            ) from error
        # After a download that broke off, the cache holds only a part of the model.
        if names is None and (folder := _cached(model)):
            return folder
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        problem = "the Hub cannot be reached" if names is None else "its download failed"
        raise FileAccessError(f"{model} is not a local path, and {problem}: {reason}") from error


def _weights(model: str, names: list[str]) -> list[str]:
    """Safetensors if there are any, else PyTorch's files."""
    from huggingface_hub import hf_hub_download

    index = files.index_among(names)
    if index is None and not any(name.lower().endswith(files.WEIGHTS) for name in names):
        if _PYTORCH in names:
            return [_PYTORCH]
        if _PYTORCH_INDEX not in names:
            raise SourceNotFoundError(f"{model} holds no {files.WEIGHTS} file and no {_PYTORCH}")
        index = _PYTORCH_INDEX
    if index is None:
        return files.weights_among(names, model)
    return [index, *files.read_index(Path(hf_hub_download(model, index))).values()]


def _outlined(model: str, sides: list[str], weights: list[str], folder: Path) -> Path:
    """The small files, and for each shard a sparse file that has only its header."""
    import huggingface_hub as hub

    shards = [name for name in weights if name.lower().endswith(files.WEIGHTS)]
    for name in [*sides, *(name for name in weights if name.lower().endswith(files.INDEX))]:
        shutil.copyfile(hub.hf_hub_download(model, name), folder / name)
    config = folder / files.CONFIG
    if not shards or (config.exists() and read_object(config).get("quantization_config")):
        raise CheckpointError(
            f"the headers of {model} are not enough to plan by; `anyquant inspect` downloads it"
        )
    for name in shards:
        found = hub.parse_safetensors_file_metadata(model, name)
        header: dict[str, object] = {
            key: {"dtype": each.dtype, "shape": each.shape, "data_offsets": each.data_offsets}
            for key, each in found.tensors.items()
        }
        text = json.dumps(
            {"__metadata__": found.metadata, **header}, separators=(",", ":")
        ).encode()
        end = max((each.data_offsets[1] for each in found.tensors.values()), default=0)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(file.tell() + end)
    return folder


def _cached(model: str) -> Path | None:
    """The copy from an earlier download, for when the Hub cannot be reached."""
    from huggingface_hub import try_to_load_from_cache

    for name in (files.CONFIG, f"model{files.WEIGHTS}", _PYTORCH):
        if isinstance(found := try_to_load_from_cache(model, name), str):
            folder = Path(found).parent
            if any(folder.glob(f"*{files.WEIGHTS}")) or any(folder.glob("pytorch_model*.bin")):
                return folder
    return None
