"""One commit of a repository, whose files the Hub's client downloads and keeps in its cache."""

import glob
import sys
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    WeakFileLock,
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
    tqdm,
    validate_repo_id,
)

import anyquant as aq
from anyquant.errors import some_of
from anyquant.storage.growing_files import grow
from anyquant.storage.json_text import LARGEST_TEXT
from anyquant_plugins.models.checkpoint.sources.model_folder import WEIGHTS
from anyquant_plugins.models.hub.address import Address

_TIMEOUT_SECONDS = 30
_RETRIES = 3
_LENGTH_BYTES = 8
_BYTES_WORTH_A_BAR = 2**24


@dataclass(frozen=True)
class Snapshot:
    """``sizes`` has each file's size in bytes, or None if that is unknown."""

    repository: str
    commit: str
    sizes: dict[str, int | None]
    cache: Path
    is_offline: bool = False

    @property
    def folder(self) -> Path:
        home = repo_folder_name(repo_id=self.repository, repo_type="model")
        return self.cache / home / "snapshots" / self.commit

    def lacking(self, names: Iterable[str]) -> list[str]:
        """Return the files among ``names`` that are not cached or have the wrong size."""
        return [name for name in names if not self._is_whole(name)]

    def _is_whole(self, name: str) -> bool:
        try:
            return self.sizes.get(name) in ((self.folder / name).stat().st_size, None)
        except OSError:
            return False

    def require(self, names: Iterable[str]) -> None:
        """Download the files among ``names`` that the cache lacks."""
        if not (lacking := self.lacking(names)):
            return
        if self.is_offline:
            raise aq.FileAccessError(
                f"the Hub cannot be reached, and the cached copy of {self.repository} is "
                f"incomplete; missing or cut short: {some_of(lacking, 5)}"
            )
        lock = self.cache / ".locks" / self.folder.parents[1].name / "anyquant.lock"
        lock.parent.mkdir(parents=True, exist_ok=True)
        # A second process would otherwise replace a file that the first has repaired and reads.
        with WeakFileLock(lock):
            # The client trusts any file that it finds in its cache, unless it is forced.
            for force in (False, True):
                if lacking := self.lacking(lacking):
                    self._download(self.commit, lacking, force)

    def record_as(self, revision: str, names: list[str]) -> None:
        """Have the client note the commit for offline runs, now that its files are all cached."""
        with suppress(OSError):  # The cache may be read-only, or the Hub gone again.
            self._download(revision, names)

    def _download(self, revision: str, names: list[str], force: bool = False) -> None:
        patterns = list(map(glob.escape, names))
        nbytes = sum(self.sizes.get(name) or 0 for name in self.lacking(names))
        has_bar = nbytes > _BYTES_WORTH_A_BAR and sys.stderr is not None and sys.stderr.isatty()
        with warnings.catch_warnings():
            # The caller reports a full disk, so the client's warning would only repeat it.
            warnings.filterwarnings("ignore", "Not enough free disk space")
            hub.snapshot_download(
                self.repository,
                revision=revision,
                allow_patterns=patterns,
                cache_dir=self.cache,
                force_download=force,
                tqdm_class=None if has_bar else _Silent,
            )

    def write_stand_in(self, name: str) -> None:
        """Write a sparse file that holds only a shard's header. The cache must be temporary."""
        url = hub.hf_hub_url(self.repository, name, revision=self.commit)

        def start(size: int) -> bytes:
            return bytes(_get(url, Range=f"bytes=0-{size - 1}").content[:size])

        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            if name.lower().endswith(WEIGHTS):
                length = int.from_bytes(start(_LENGTH_BYTES), "little")
                file.write(start(_LENGTH_BYTES + min(length, LARGEST_TEXT)))
            grow(file, self.sizes[name] or file.tell(), sparse=True)

    def in_cache(self, cache: Path, keep: Iterable[str]) -> "Snapshot":
        """Return this commit in another cache, with links to the files of ``keep`` in this one."""
        moved = replace(self, cache=cache)
        for name in filter(self._is_whole, keep):
            with suppress(OSError):  # A file that cannot be linked is downloaded again.
                (link := moved.folder / name).parent.mkdir(parents=True, exist_ok=True)
                try:
                    link.symlink_to(self.folder / name)
                except OSError:  # On Windows, a symbolic link needs a privilege.
                    link.hardlink_to((self.folder / name).resolve())
        return moved


class _Silent(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]


def _get(url: str, **headers: str) -> Any:
    """Return the Hub's response. The client repeats the request if the Hub is busy."""
    response = http_backoff(
        "GET",
        url,
        max_retries=_RETRIES,
        retry_on_exceptions=(),  # Without a network, the cache is used at once.
        headers=build_hf_headers(headers=headers),
        timeout=_TIMEOUT_SECONDS,
    )
    hf_raise_for_status(response)
    return response


def current_snapshot(address: Address) -> Snapshot:
    """Ask the Hub for the revision's commit, so that every file comes from the same one."""
    repository, revision = address.repository, quote(address.revision, safe="")
    validate_repo_id(repository)
    # The client's model_info asks the same, but gives up after one failure.
    commit = _get(f"{constants.ENDPOINT}/api/models/{repository}/revision/{revision}").json()["sha"]
    if not commit.isalnum():
        raise ValueError(f"the Hub names the commit {commit!r:.80}")
    tree = hub.list_repo_tree(repository, revision=commit, recursive=True)
    files = (entry for entry in tree if isinstance(entry, hub.RepoFile))
    return Snapshot(repository, commit, {file.path: file.size for file in files}, _cache())


def cached_snapshot(address: Address) -> Snapshot | None:
    """Return the revision as it was last cached, or None if it never was.

    If the client recorded no list of files, the snapshot lists the files that are present.
    """
    repository, revision = address.repository, address.revision
    try:
        # With every file ignored, the client finds the folder without judging its completeness.
        folder = Path(
            hub.snapshot_download(
                repository, revision=revision, ignore_patterns="*", local_files_only=True
            )
        )
    except (OSError, ValueError):
        return None
    sizes: dict[str, int | None]
    try:
        sizes = {x.path: x.size for x in hub.get_cached_repo_tree(repository, revision=revision)}
    except errors.CachedRepoTreeNotFoundError:
        present = (path for path in folder.rglob("*") if not path.is_dir())
        sizes = dict.fromkeys(path.relative_to(folder).as_posix() for path in present)
    return Snapshot(repository, folder.name, sizes, _cache(), is_offline=True) if sizes else None


def _cache() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser().absolute()
