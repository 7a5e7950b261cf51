"""Keeps a repository's files in the Hub client's cache, and checks that they are complete."""

import atexit
import json
import shutil
import tempfile
import uuid
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

import anyquant as aq
from anyquant.extend import read_object, some_of
from anyquant_plugins.hub.address import Address

_TIMEOUT_SECONDS = 30
_PARALLEL_DOWNLOADS = 8


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository. ``sizes`` has each file's size in bytes, or None if unknown."""

    repository: str
    commit: str
    sizes: dict[str, int | None]
    cache: Path

    @property
    def folder(self) -> Path:
        return self._home / "snapshots" / self.commit

    @property
    def _home(self) -> Path:
        return _home_of(self.repository, self.cache)

    def lacking(self, names: Iterable[str]) -> list[str]:
        """Return the files among ``names`` that are not cached or have the wrong size."""
        return [name for name in names if not self._is_whole(name)]

    def _is_whole(self, name: str) -> bool:
        try:
            size = (self.folder / name).stat().st_size
        except OSError:
            return False
        return self.sizes.get(name) in (None, size)

    def require(self, names: Iterable[str]) -> None:
        """Download the files among ``names`` that the cache lacks."""
        if not (lacking := self.lacking(names)):
            return
        lock = self.cache / ".locks" / self._home.name / "anyquant.lock"
        lock.parent.mkdir(parents=True, exist_ok=True)
        # Without the lock, a second process would replace a file that the first has repaired and
        # is reading.
        with WeakFileLock(lock), warnings.catch_warnings():
            # The caller reports a full disk, so the client's warning would only repeat it.
            warnings.filterwarnings("ignore", "Not enough free disk space")
            with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
                list(pool.map(self._download, lacking))

    def _download(self, name: str) -> None:
        # The client trusts any file that it finds in its cache, unless it is forced.
        for force in (False, True):
            if not self._is_whole(name):
                hub.hf_hub_download(
                    self.repository,
                    name,
                    revision=self.commit,
                    cache_dir=self.cache,
                    force_download=force,
                )

    def remember(self, revision: str) -> None:
        """Record the commit and its list of files for offline runs, if the cache can be written."""
        with suppress(OSError):
            _write(_listing_path(self._home, self.commit), json.dumps(self.sizes).encode())
            if revision != self.commit:
                _write(self._home / "refs" / revision, self.commit.encode())

    def in_temporary_cache(self, keep: Iterable[str]) -> "Snapshot":
        """Return this commit in a cache that is deleted at exit, with links to ``keep``."""
        moved = replace(self, cache=Path(tempfile.mkdtemp(prefix="anyquant-")))
        atexit.register(shutil.rmtree, moved.cache, ignore_errors=True)
        for name in filter(self._is_whole, keep):
            with suppress(OSError):  # A file that cannot be linked is downloaded again.
                (moved.folder / name).parent.mkdir(parents=True, exist_ok=True)
                (moved.folder / name).symlink_to(self.folder / name)
        return moved


class OfflineSnapshot(Snapshot):
    """A snapshot that uses only the files that earlier downloads left in the cache."""

    def require(self, names: Iterable[str]) -> None:
        if lacking := self.lacking(names):
            raise aq.FileAccessError(
                f"the Hub cannot be reached, and the cached copy of {self.repository} is "
                f"incomplete; missing or cut short: {some_of(lacking, 5)}"
            )


def current_snapshot(address: Address) -> Snapshot:
    """Ask the Hub for the revision's commit, so that every file comes from the same one."""
    repository = address.repository
    # Without a network this fails at once, whereas listing the files retries for half a minute.
    commit = hub.model_info(repository, revision=address.revision, timeout=_TIMEOUT_SECONDS).sha
    assert commit is not None
    tree = hub.list_repo_tree(repository, revision=commit, recursive=True)
    sizes: dict[str, int | None] = {
        entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)
    }
    return Snapshot(repository, commit, sizes, _cache())


def cached_snapshot(address: Address) -> OfflineSnapshot | None:
    """Return the revision as it was last cached, or None if it never was.

    If no file list was recorded, the snapshot lists the files that are present.
    """
    home, commit = _home_of(address.repository, _cache()), address.revision
    with suppress(OSError, UnicodeError):
        commit = (home / "refs" / address.revision).read_text(encoding="ascii").strip()
    if not commit.isalnum():
        return None
    try:
        sizes = read_object(_listing_path(home, commit))
    except aq.AnyquantError:
        folder = home / "snapshots" / commit
        present = (path for path in folder.rglob("*") if not path.is_dir())
        sizes = dict.fromkeys(path.relative_to(folder).as_posix() for path in present)
    return OfflineSnapshot(address.repository, commit, sizes, _cache()) if sizes else None


def _cache() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser().absolute()


def _home_of(repository: str, cache: Path) -> Path:
    return cache / f"models--{repository.replace('/', '--')}"


def _listing_path(home: Path, commit: str) -> Path:
    return home / "anyquant" / f"{commit}.json"


def _write(path: Path, content: bytes) -> None:
    """Replace the file atomically, so that no other process reads it half written."""
    if path.is_file() and path.read_bytes() == content:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
