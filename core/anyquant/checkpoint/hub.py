"""Fetching a model from the Hugging Face Hub."""

import glob
import re
from pathlib import Path

from anyquant.checkpoint import files
from anyquant.errors import AnyquantError, FileAccessError, SourceNotFoundError

_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def is_hub_id(text: str) -> bool:
    return _ID.fullmatch(text) is not None and not text.lower().endswith(files.WEIGHTS)


def download(model: str) -> Path:
    """A folder in the Hub's cache with the weights and the side files, and nothing else."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        names = [name for name in hub.list_repo_files(model) if "/" not in name]
        wanted = [name for name in names if files.is_side_file(name)]
        if index := files.index_among(names):
            wanted += [index, *files.read_index(Path(hub.hf_hub_download(model, index))).values()]
        else:
            wanted += files.weights_among(names, model)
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
        return _cached(model, error)


def _cached(model: str, cause: Exception) -> Path:
    """The copy from an earlier download, for when the Hub cannot be reached."""
    from huggingface_hub import try_to_load_from_cache

    for name in (files.CONFIG, f"model{files.WEIGHTS}"):
        if isinstance(found := try_to_load_from_cache(model, name), str):
            folder = Path(found).parent
            if any(folder.glob(f"*{files.WEIGHTS}")):
                return folder
    reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
    raise FileAccessError(
        f"{model} is not a local path, and cannot be downloaded from the Hub: {reason}"
    ) from cause
