"""Exchanging an earlier output's files for the new ones, without touching any other file."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from anyquant.errors import OutputExistsError, some_of
from anyquant.storage.atomic_files import copy_access, flush, flush_names, move_file, remove_file
from anyquant_plugins.models.checkpoint.output.manifest import (
    earlier_files,
    files_below,
    listed_files,
    unchanged_files,
    write_manifest,
)
from anyquant_plugins.models.checkpoint.output.target import Output
from anyquant_plugins.models.checkpoint.sources import model_folder


class Swap:
    """Moves the files that were assembled in ``staging`` to the output, in two steps.

    ``commit`` records which files are removed and added, and takes effect with one atomic rename.
    ``finish`` then moves the files, and can be repeated after a crash at any point.
    """

    def __init__(self, output: Output, workspace: Path) -> None:
        self._output = output
        self.staging, self._committed = workspace / "new", workspace / "committed"
        self._stale_list = workspace / "stale.json"
        self._target = output.path.resolve()
        self._folder = self._target.parent if output.as_file else self._target
        self.new = self.staging / (self._target.name or "output")

    @property
    def is_committed(self) -> bool:
        return self._committed.exists()

    def check(self, names: Collection[str]) -> None:
        """Raise if existing files that may not be removed conflict with the named new files."""
        if self._output.as_file:
            self._check_places([self._output.file_named(x, self._target).name for x in names], ())
        else:
            self._check_places(names, self._stale(names))

    def commit(self) -> list[str]:
        """Commit to the swap, and return notices about the existing files that are kept."""
        if not self._output.as_file:
            write_manifest(self.new / model_folder.MANIFEST, self.new, files_below(self.new))
        moves = self._moves(self.staging)
        names = [Path(os.path.relpath(place, self._folder)).as_posix() for place in moves.values()]
        stale = self._stale(names)
        self._check_places(names, stale)
        flush(self.staging)
        for path, place in moves.items():
            copy_access(place, path)
        write_manifest(self._stale_list, self._folder, stale)
        flush(self._stale_list)
        self._output.swap_marker.touch()
        self.staging.rename(self._committed)
        flush_names(self._committed.parent)
        return self._leftover_notices({*names, *stale})

    def finish(self) -> None:
        if not self.is_committed:
            return
        folder = self._committed / self.new.name
        if folder.is_dir() and not self._target.exists():
            folder.rename(self._target)
        moves = self._moves(self._committed)
        stale = [self._folder / name for name in unchanged_files(self._stale_list, self._folder)]
        # Remove all old files before adding any new one, so that no mixture can be loaded.
        replaced = list(moves.values()) if len(moves) > 1 else []
        for path in sorted([*stale, *replaced], key=self._load_order, reverse=True):
            remove_file(path)
        self._remove_emptied_folders(moves.values())
        for path, place in sorted(moves.items(), key=lambda move: self._load_order(move[1])):
            place.parent.mkdir(parents=True, exist_ok=True)
            move_file(path, place)
        for folder in {self._folder, *(place.parent for place in moves.values())}:
            flush_names(folder)
        self._committed.rename(self.staging)

    def _remove_emptied_folders(self, places: Collection[Path]) -> None:
        """Remove the subfolders that held only stale files, and that receive no new one."""
        stale = (Path(name) for name in listed_files(self._stale_list))
        emptied = {self._folder / parent for path in stale for parent in path.parents[:-1]}
        needed = {parent for place in places for parent in place.parents}
        for folder in sorted(emptied - needed, reverse=True):
            with suppress(OSError):  # The folder holds a user's file, or is gone already.
                folder.rmdir()

    def _moves(self, root: Path) -> dict[Path, Path]:
        """Return the destination of each file below ``root``. Some may go beside the output."""
        moves = {}
        for name in files_below(root):
            first, *rest = Path(name).parts
            start = self._target if first == self.new.name else self._target.parent / first
            moves[root / name] = start.joinpath(*rest)
        return moves

    def _load_order(self, path: Path) -> tuple[bool, bool, bool]:
        """Return a sort key that puts last the files that make the output loadable."""
        return (
            path == self._target,
            path == self._folder / model_folder.CONFIG,
            path.parent == self._folder and path.name in model_folder.ENTRY_FILES,
        )

    def _stale(self, names: Collection[str]) -> list[str]:
        earlier = earlier_files(self._target, self._folder) if self._output.may_replace else ()
        inputs = self._output.inputs
        return sorted(name for name in {*earlier} - {*names} if self._folder / name not in inputs)

    def _check_places(self, names: Collection[str], stale: Collection[str]) -> None:
        for name in names:
            place = self._folder / name
            self._output.inputs.check_spared(place)
            if place.is_dir() and not place.is_symlink():
                raise OutputExistsError(f"{place} is a folder, and the output has a file there")
            for parent in (self._folder / above for above in Path(name).parents[:-1]):
                if parent.is_symlink() or parent.is_file():
                    raise OutputExistsError(f"{parent} is in the way of the output's {name}")
            is_beside = self._output.as_file or name.startswith("..")
            if is_beside and place != self._target and place.exists():
                self._output.check_may_replace(place)
        if self._output.as_file or not any(name in names for name in model_folder.ENTRY_FILES):
            return
        for name in model_folder.ENTRY_FILES:
            if name in names:
                return
            if name not in stale and (self._folder / name).exists():
                raise OutputExistsError(
                    f"{self._output.path / name} would be loaded in place of the new weights, and "
                    "nothing shows that anyquant wrote it; move it away, or name another output"
                )

    def _leftover_notices(self, handled: Collection[str]) -> list[str]:
        if self._output.as_file:
            stem, suffix = re.escape(self._target.stem), re.escape(self._target.suffix)
            beside = sorted({path.name for path in self._folder.glob("*")}.difference(handled))
            kept = [name for name in beside if re.fullmatch(rf"{stem}(-\d+-of-\d+)?{suffix}", name)]
            return [f"Kept {some_of(kept, 5)}, which this run did not write."] if kept else []
        paths = [*self._folder.glob("*"), *self._folder.glob("*/*")]
        present = sorted(path.relative_to(self._folder).as_posix() for path in paths)
        kept = [
            name for name in present if name not in handled and model_folder.is_loaded_file(name)
        ]
        if not kept:
            return []
        return [
            f"Kept {some_of(kept, 5)} in {self._output.path}, which this run did not write. "
            "Runtimes may load such files with the new model."
        ]
