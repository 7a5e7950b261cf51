"""Resolves a Hub name to local files, even when offline or when the cache cannot be written."""

import atexit
import errno
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from huggingface_hub import errors

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.model_folder import WEIGHTS
from anyquant_plugins.models.checkpoint.sources.source import Source
from anyquant_plugins.models.hub.address import WEIGHT_SUFFIXES, Address, parse_address
from anyquant_plugins.models.hub.needed_files import (
    external_data,
    files_beside_graph,
    files_inside,
    folder_files,
)
from anyquant_plugins.models.hub.snapshot import Snapshot, cached_snapshot, current_snapshot
from anyquant_plugins.models.libraries.peft import WEIGHT_FILES as ADAPTER_WEIGHTS

Check = Callable[[Source], None] | None

_UNWRITABLE = ("ENOSPC", "EDQUOT", "EROFS", "EACCES", "EPERM", "ENOTDIR", "EEXIST")


def fetch(
    name: str,
    revision: str | None,
    outline: Path | None,
    scratch: Path | None = None,
    check: Check = None,
    whole: bool = False,
) -> Source | None:
    """Download the folder or file that ``name`` stands for, and return it as a source.

    Return None if ``name`` is not a Hub name. A dry run leaves the cache as it is, and downloads to
    ``scratch``. With an ``outline``, the weights that are not cached get stand-ins. A pipeline
    is refused, unless it is wanted ``whole``.
    """
    if (address := parse_address(name, revision)) is None:
        return None
    address = replace(address, is_pipeline=whole)
    # The client's HTTP errors have different classes in different releases, so all are caught.
    try:
        snapshot = current_snapshot(address)
    except Exception as error:
        return replace(_from_cache(address, error), name=name)
    try:
        if (scratch := scratch or outline) is None:
            return replace(_download(address, snapshot, check), name=name)
        with suppress(aq.FileAccessError):  # The cache lacks some file.
            return replace(_gather(address, replace(snapshot, is_offline=True)), name=name)
        temporary = _moved(address, snapshot, scratch)
        return replace(_gather(address, temporary, check, outline is not None), name=name)
    except (aq.AnyquantError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, errors.GatedRepoError):
            _raise_if_refused(address, error)
        raise aq.FileAccessError(
            f"{address} is not a local path, and its download failed: {_reason(error)}"
        ) from error


def _download(address: Address, snapshot: Snapshot, check: Check) -> Source:
    try:
        source = _gather(address, snapshot, check)
    except Exception as error:
        if (problem := _disk_problem(error)) is None:
            raise
    else:
        if cached_snapshot(address) != replace(snapshot, is_offline=True):
            snapshot.record_as(address.revision, _names(address, snapshot))
        return source
    warnings.warn(
        f"cannot write to the download cache {snapshot.cache}: {problem}; {address} goes to a "
        "temporary folder for this run. Set HF_HUB_CACHE to a folder that can keep it",
        aq.AnyquantWarning,
        stacklevel=2,
    )
    folder = Path(tempfile.mkdtemp(prefix="anyquant-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return _gather(address, _moved(address, snapshot, folder), check)


def _moved(address: Address, snapshot: Snapshot, cache: Path) -> Snapshot:
    """Return the snapshot in another cache, which reuses the files of a folder.

    A single file is downloaded again, because an ONNX graph and its data must lie in one cache.
    """
    return snapshot.in_cache(cache, () if address.path in snapshot.sizes else snapshot.sizes)


def _from_cache(address: Address, error: Exception) -> Source:
    """Use an earlier download, as the client does, even if the Hub has rejected the token."""
    unreachable = f"{address} is not a local path, and the Hub cannot be reached: {_reason(error)}"
    is_gone = isinstance(error, errors.RevisionNotFoundError)
    if is_gone or (snapshot := cached_snapshot(address)) is None:
        _raise_if_refused(address, error)
        raise aq.FileAccessError(unreachable) from error
    is_listed = None not in snapshot.sizes.values()
    try:
        source = _gather(address, snapshot)
    except (aq.SourceNotFoundError, aq.FileAccessError) as missing:
        _raise_if_refused(address, error)
        if is_listed:
            raise
        raise aq.FileAccessError(f"{unreachable}; in the cache, {missing}") from error
    if not is_listed:
        warnings.warn(
            f"the Hub cannot be reached, so the cached files of {address} are used, although the "
            "cache has no list to show that they are all there",
            aq.AnyquantWarning,
            stacklevel=2,
        )
    return source


def _names(address: Address, snapshot: Snapshot) -> list[str]:
    return [address.path] if address.path in snapshot.sizes else folder_files(address, snapshot)


def _gather(
    address: Address, snapshot: Snapshot, check: Check = None, only_headers: bool = False
) -> Source:
    is_file, names = address.path in snapshot.sizes, _names(address, snapshot)
    remote = tuple(files_inside(address, snapshot))
    source = Source(str(address), snapshot.folder / address.path, remote)
    weights = snapshot.lacking(name for name in names if name.lower().endswith(WEIGHT_SUFFIXES))
    # An adapter in PyTorch's format has no header to fetch, and is small enough to download.
    weights = [name for name in weights if not name.endswith(ADAPTER_WEIGHTS[1])]
    # Only some formats use the card, so an offline run does without it.
    card = (
        [] if snapshot.is_offline or "README.md" not in remote else [f"{address.prefix}README.md"]
    )
    small = [name for name in [*names, *card] if name not in weights]
    snapshot.require(names if snapshot.is_offline else small)
    if weights and check and not is_file:
        check(replace(source))  # A source remembers its listing, which will grow.
    if weights and only_headers:
        has_headers = any(name.lower().endswith(WEIGHTS) for name in weights)
        if not has_headers or replace(source).quantization:
            raise aq.CheckpointError(
                f"the headers of {address} are not enough to plan by; "
                "`anyquant inspect` downloads it"
            )
        for name in weights:
            snapshot.write_stand_in(name)
        return source
    snapshot.require(weights)
    if is_file:
        snapshot.require(external_data(address.path, snapshot))
        snapshot.require(files_beside_graph(address.path, snapshot))
    return source


def _raise_if_refused(address: Address, error: Exception) -> None:
    """Raise if the error means that the model is gated, private or missing."""
    if isinstance(error, errors.GatedRepoError):
        raise aq.FileAccessError(
            f"{address.repository} is gated: accept its terms on the Hub, then run `hf auth login`"
        ) from error
    if isinstance(error, errors.RevisionNotFoundError):
        raise aq.SourceNotFoundError(
            f"{address.repository} has no branch, tag or commit {address.revision!r}"
        ) from error
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        at = "" if address.revision == "main" else f" at the revision {address.revision!r}"
        raise aq.SourceNotFoundError(
            f"{address} is neither a local path nor a Hub model that you can read{at}; "
            "for a private model, or if your token has expired, run `hf auth login`"
        ) from error


def _disk_problem(error: Exception) -> str | None:
    """Return the system's message if the error is about a full or unwritable disk.

    The error's text is searched too, because errors from Xet downloads have no errno.
    """
    if isinstance(error, OSError) and errno.errorcode.get(error.errno or 0) in _UNWRITABLE:
        return error.strerror  # Windows has words of its own for these.
    problems = (os.strerror(getattr(errno, code)) for code in _UNWRITABLE)
    return next((problem for problem in problems if problem in str(error)), None)


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
