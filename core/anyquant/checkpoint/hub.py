"""Fetching a model from the Hugging Face Hub."""

import glob
import re
from pathlib import Path

from anyquant.checkpoint import files
from anyquant.errors import AnyquantError, FileAccessError, SourceNotFoundError

_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (files.WEIGHTS, ".gguf", ".onnx", ".npz", ".npy", ".bin", ".pt", ".pth", ".json")
_PATIENCE = 30  # seconds
_PYTORCH = "pytorch_model.bin"
_PYTORCH_INDEX = "pytorch_model.bin.index.json"


def is_hub_id(text: str) -> bool:
    return _ID.fullmatch(text) is not None and not text.lower().endswith(_FILE_SUFFIXES)


def download(model: str) -> Path:
    """A folder in the Hub's cache with the weights and the side files, and nothing else."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    names = None
    try:
        # Without a network, list_repo_files would first retry for half a minute.
        listed = hub.model_info(model, timeout=_PATIENCE).siblings or []
        names = [each.rfilename for each in listed if "/" not in each.rfilename]
        wanted = [*filter(files.is_side_file, names), *_weights(model, names)]
        patterns = [glob.escape(name) for name in dict.fromkeys(wanted)]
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


def _cached(model: str) -> Path | None:
    """The copy from an earlier download, for when the Hub cannot be reached."""
    from huggingface_hub import try_to_load_from_cache

    for name in (files.CONFIG, f"model{files.WEIGHTS}", _PYTORCH):
        if isinstance(found := try_to_load_from_cache(model, name), str):
            folder = Path(found).parent
            if any(folder.glob(f"*{files.WEIGHTS}")) or any(folder.glob("pytorch_model*.bin")):
                return folder
    return None
