"""Resolves a Hub name to local files, even when offline or when the cache cannot be written."""

import errno
import os
import warnings
from dataclasses import replace
from pathlib import Path

from huggingface_hub import errors

import anyquant as aq
from anyquant.extend import Source
from anyquant_plugins.hub.address import WEIGHT_SUFFIXES, Address, parse_address
from anyquant_plugins.hub.cache import OfflineSnapshot, Snapshot, cached_snapshot, current_snapshot
from anyquant_plugins.hub.outline import write_outline
from anyquant_plugins.hub.selection import external_data, files_inside, folder_files, model_card
from anyquant_plugins.peft import WEIGHT_FILES as ADAPTER_WEIGHTS

_UNWRITABLE = ("ENOSPC", "EDQUOT", "EROFS", "EACCES", "EPERM", "ENOTDIR", "EEXIST")


def fetch(name: str, revision: str | None, outline: Path | None) -> Source | None:
    """Download the folder or file that ``name`` stands for, and return it as a source.

    Return None if ``name`` is not a Hub name. A dry run passes a folder as ``outline``, which
    receives a stand-in for weights that are not cached yet.
    """
    if (address := parse_address(name, revision)) is None:
        return None
    # The client's HTTP errors have different classes in different releases, so all are caught.
    try:
        snapshot = current_snapshot(address)
    except Exception as error:
        _raise_if_refused(address, error)
        return replace(_from_cache(address, error), name=name)
    try:
        return replace(_download(address, snapshot, outline), name=name)
    except (aq.AnyquantError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, errors.GatedRepoError):
            _raise_if_refused(address, error)
        raise aq.FileAccessError(
            f"{address} is not a local path, and its download failed: {_reason(error)}"
        ) from error


def _download(address: Address, snapshot: Snapshot, outline: Path | None) -> Source:
    snapshot.remember(address.revision)
    try:
        return _gather(address, snapshot, outline)
    except Exception as error:
        if (problem := _disk_problem(error)) is None:
            raise
    # An ONNX file and its data must lie in one cache, so only a folder's files are reused.
    temporary = snapshot.in_temporary_cache(
        () if address.path in snapshot.sizes else snapshot.sizes
    )
    warnings.warn(
        f"cannot write to the download cache {snapshot.cache}: {problem}; {address} goes to a "
        "temporary folder for this run. Set HF_HUB_CACHE to a folder that can keep it",
        aq.AnyquantWarning,
        stacklevel=2,
    )
    return _gather(address, temporary, outline)


def _from_cache(address: Address, error: Exception) -> Source:
    unreachable = f"{address} is not a local path, and the Hub cannot be reached: {_reason(error)}"
    if (snapshot := cached_snapshot(address)) is None:
        raise aq.FileAccessError(unreachable) from error
    if None not in snapshot.sizes.values():
        return _gather(address, snapshot, None)
    try:
        source = _gather(address, snapshot, None)
    except aq.SourceNotFoundError as missing:
        raise aq.FileAccessError(f"{unreachable}; in the cache, {missing}") from error
    warnings.warn(
        f"the Hub cannot be reached, so the cached files of {address} are used, although the "
        "cache has no list to show that they are all there",
        aq.AnyquantWarning,
        stacklevel=2,
    )
    return source


def _gather(address: Address, snapshot: Snapshot, outline: Path | None) -> Source:
    is_file = address.path in snapshot.sizes
    names = [address.path] if is_file else folder_files(address, snapshot)
    remote = tuple(files_inside(address, snapshot))
    if outline is not None and snapshot.lacking(filter(_holds_weights, names)):
        write_outline(address, snapshot, names, outline)
        return Source(str(address), outline / address.path, remote)
    snapshot.require(names)
    if is_file:
        snapshot.require(external_data(address.path, snapshot))
    elif not isinstance(snapshot, OfflineSnapshot):  # Only some formats use the card, if it exists.
        snapshot.require(model_card(address, snapshot))
    return Source(str(address), snapshot.folder / address.path, remote)


def _holds_weights(name: str) -> bool:
    """An adapter in PyTorch's format has no header to fetch, and is small enough to download."""
    return name.lower().endswith(WEIGHT_SUFFIXES) and not name.endswith(ADAPTER_WEIGHTS[1])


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
            f"{address} is neither a local path nor a Hub model that you can read{at}"
        ) from error


def _disk_problem(error: Exception) -> str | None:
    """Return the system's message if the error is about a full or unwritable disk.

    The error's text is searched, because errors from Xet downloads have no errno.
    """
    problems = (os.strerror(getattr(errno, code)) for code in _UNWRITABLE)
    return next((problem for problem in problems if problem in str(error)), None)


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
