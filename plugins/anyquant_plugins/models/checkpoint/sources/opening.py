"""Opening a source as a checkpoint, with any fine-tuning adapter merged into its tensors."""

import json
import os
import shutil
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from anyquant.common.text_files import user_path
from anyquant.errors import (
    CheckpointError,
    FileFormatError,
    OptionError,
    SourceNotFoundError,
    file_access,
)
from anyquant_plugins.models.checkpoint.sources import model_folder
from anyquant_plugins.models.checkpoint.sources.adapters import AdapterFormat
from anyquant_plugins.models.checkpoint.sources.decoding import decoded_checkpoint, with_tensors_of
from anyquant_plugins.models.checkpoint.sources.source import (
    Checkpoint,
    Source,
    copy_files,
    find_source,
    is_quantized,
    read_source,
)
from anyquant_plugins.models.policy.conventions import all_conventions


@dataclass(frozen=True)
class _Adapter:
    source: Source
    format: AdapterFormat
    config: Path
    weights: Path


def open_checkpoint(
    source: str | os.PathLike[str],
    download: bool = True,
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    scratch: Path | None = None,
    needs_weights: bool = False,
    check: Callable[[Source], None] | None = None,
) -> Checkpoint:
    """Open a source, and merge the adapter that is named, that it holds, or that it is.

    In a dry run, ``scratch`` is a temporary folder for whatever is not local yet. Unless the run
    ``needs_weights``, it gets only stand-ins for them. ``check`` may refuse a remote model from its
    small files, before its weights are downloaded.
    """

    def find(name: str | os.PathLike[str], revision: str | None) -> Source:
        own = scratch and Path(mkdtemp(dir=scratch))
        outline = None if needs_weights else own
        return find_source(name, download, outline, revision, scratch=own, check=check)

    if adapter is not None and not isinstance(adapter, str | os.PathLike):
        raise OptionError(f"an adapter is a folder or a Hub id, not a {type(adapter).__name__}")
    files = find(source, revision)
    if adapter is not None:
        named = _required_adapter(find(adapter, None))
        named.format.base_of(named.config)
        return _merged(_read_base(files), named)
    if model_folder.is_only_adapter(files.names):
        own = _required_adapter(files)
        return _merged(_read_base(_base_of(own, find)), own)
    base, beside = read_source(files), _adapter_in(files)
    if beside is None or is_quantized(base):
        return _noting_unmerged(base)
    # Merged weights are often saved beside their adapter, which must not be added twice.
    trained_on, _ = beside.format.base_of(beside.config)
    if not trained_on or user_path(trained_on).resolve() != files.path.resolve():
        raise CheckpointError(
            f"{files.name} holds a model and an adapter; if the model's weights lack the adapter, "
            f"add --adapter {files.name}, and otherwise use a copy without {beside.config.name}"
        )
    return _merged(base, beside)


def read_origins(origins: tuple[Source, ...]) -> Checkpoint:
    """Read a checkpoint again from its source's ``origins``, without fetching anything."""
    if not origins[1:]:
        return read_source(origins[0])
    return _merged(_read_base(origins[0]), _required_adapter(origins[1]))


def _adapter_formats() -> list[AdapterFormat]:
    return [format for format in all_conventions() if isinstance(format, AdapterFormat)]


def _adapter_in(source: Source) -> _Adapter | None:
    for format in _adapter_formats():
        wanted = (format.config_file, *format.weight_files)
        config, *choices = (model_folder.find(name, source.names) for name in wanted)
        if config and (weights := next(filter(None, choices), None)):
            return _Adapter(source, format, source.path / config, source.path / weights)
    return None


def _required_adapter(source: Source) -> _Adapter:
    if adapter := _adapter_in(source):
        return adapter
    needs = [f"{x.config_file} and {' or '.join(x.weight_files)}" for x in _adapter_formats()]
    raise SourceNotFoundError(
        f"{source.name} is not an adapter's folder, which holds "
        + (", or ".join(needs) or "files that no installed plugin knows")
    )


def _base_of(adapter: _Adapter, find: Callable[[str, str | None], Source]) -> Source:
    name, revision = adapter.format.base_of(adapter.config)
    remedy = "give the base model as the source, and this as --adapter"
    if not name:
        raise CheckpointError(f"the adapter {adapter.source.name} names no base model; {remedy}")
    try:
        return find(name, None if os.path.lexists(name) else revision)
    except SourceNotFoundError as error:
        raise SourceNotFoundError(
            f"the base model of the adapter {adapter.source.name} is missing: {error}; {remedy}"
        ) from error


def _read_base(source: Source) -> Checkpoint:
    if model_folder.is_only_adapter(source.names):
        raise CheckpointError(f"{source.name} is itself an adapter, and only one can be merged")
    return as_model(read_source(source))


def as_model(checkpoint: Checkpoint) -> Checkpoint:
    """Return the weights under a model library's names. Raise if the format's own have no model."""
    return checkpoint.as_model() if checkpoint.as_model else checkpoint


def as_model_if_known(checkpoint: Checkpoint) -> Checkpoint:
    try:
        return as_model(checkpoint)
    except (CheckpointError, FileFormatError) as error:
        notice = f"{error}. Its tensors keep their own names."
        return replace(checkpoint, notices=(*checkpoint.notices, notice))


def _noting_unmerged(base: Checkpoint, why: str | None = None) -> Checkpoint:
    """Add a notice if the base's folder holds files of an adapter that is not merged."""
    source = base.source
    if not (files := [name for name in source.names if model_folder.is_adapter_file(name)]):
        return base
    if why is None:
        is_whole = _adapter_in(source) is not None
        why = (
            "the model is already quantized" if is_whole else "the rest of that adapter is missing"
        )
    notice = f"Left out {', '.join(files)} of {source.name} without merging, since {why}."
    return replace(base, notices=(*base.notices, notice))


def with_side_files(
    source: Source, origins: tuple[Source, ...], files: Mapping[str, Path], config: Any
) -> Source:
    """Return a source with these files and this config, in a folder that lives as long as it does.

    Exporters and loaders read the config and the tokenizer from the source's folder.
    """
    with file_access("write", "a temporary folder"):
        source = replace(source, path=Path(mkdtemp(prefix="anyquant-")), merged_from=origins)
        weakref.finalize(source, shutil.rmtree, source.path, ignore_errors=True)
        copy_files(files, source.path)
        if config is not None:
            (source.path / model_folder.CONFIG).write_text(json.dumps(config), "utf-8")
    return source


def _merged(base: Checkpoint, adapter: _Adapter) -> Checkpoint:
    source = base.source
    if source.path.resolve() != adapter.source.path.resolve():
        base = _noting_unmerged(base, "another adapter is merged")
    weights = replace(
        read_source(Source(adapter.source.name, adapter.weights)), source=adapter.source
    )
    floats = decoded_checkpoint(base)
    merge = adapter.format.merge(floats, weights, adapter.config)
    same = {
        name for name in floats.decoded if merge.checkpoint.tensors[name] is floats.tensors[name]
    }
    merged = replace(source, merged_from=(source.origins[0], adapter.source))
    # A base with ``merged_from`` has a temporary folder that goes with it, so its files are copied.
    is_changed = (merge.config, merge.files) != (base.config, source.carried_files)
    if source.path.is_dir() and (is_changed or source.merged_from):
        merged = with_side_files(source, merged.origins, merge.files, merge.config)
    notice = f"The adapter {adapter.source.name} is merged into {source.name}."
    return replace(
        with_tensors_of(base, merge.checkpoint, same),
        source=merged,
        model_config=base.model_config and merge.config,
        nbytes=base.nbytes + weights.nbytes,
        notices=(notice, *merge.checkpoint.notices),
    )
