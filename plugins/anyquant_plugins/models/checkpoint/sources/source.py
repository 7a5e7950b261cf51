"""Finding a checkpoint's files, and the reader that understands them."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from anyquant.common.arrays import Array
from anyquant.common.text_files import user_path
from anyquant.errors import (
    FileFormatError,
    OptionError,
    PluginError,
    SourceNotFoundError,
    file_access,
    some_of,
)
from anyquant.registry.entries import registry
from anyquant.scheme import Scheme
from anyquant.storage.layout import TensorInfo
from anyquant.storage.safetensors import SafetensorsFile
from anyquant.storage.spans import FileLayout, write_file
from anyquant.tensor import QuantizedTensor
from anyquant_plugins.models.checkpoint.sources import model_folder, side_files
from anyquant_plugins.models.checkpoint.sources.config_sizes import read_config
from anyquant_plugins.models.checkpoint.sources.local_paths import without_local_paths
from anyquant_plugins.models.policy.conventions import assign_roles
from anyquant_plugins.models.policy.layers import Role


@dataclass(frozen=True)
class Source:
    """A checkpoint's files, as a reader is given them.

    Attributes:
        name: the source as the user named it, for messages.
        path: the local file or folder.
        remote_files: the relative paths of all files in the remote folder that ``path`` is a
            partial copy of, so that a notice can name those that were left out.
        merged_from: the base model and any adapter, if one is merged or the config is changed.
            ``path`` may then be a temporary folder that holds only the side files.
    """

    name: str
    path: Path
    remote_files: tuple[str, ...] = ()
    merged_from: tuple["Source", ...] = ()

    @property
    def origins(self) -> tuple["Source", ...]:
        """The sources whose files are read: this one, or the base model and the adapter."""
        return self.merged_from or (self,)

    @cached_property
    def names(self) -> list[str]:
        """The names of the files at the top of the folder, without links to unrelated files."""
        files = (name for name in side_files.local_listing(self.path)("") if name[-1] != "/")
        return [name for name in files if not side_files.is_foreign_link(self.path, name)]

    @cached_property
    def config(self) -> dict[str, Any] | None:
        """The folder's ``config.json`` without any local path, or None if there is none."""
        name = model_folder.find(model_folder.CONFIG, self.names)
        return None if name is None else without_local_paths(read_config(self.path / name))

    @cached_property
    def quantization(self) -> Any:
        """How the source says that it is quantized, or None.

        This is the config's ``quantization_config``, or what a tool keeps in another place.
        """
        config = self.config or {}
        for section in (config, config.get("text_config")):
            if isinstance(section, dict) and (key := next(_quantization_keys(section), None)):
                return section[key]
        for file, method in side_files.QUANTIZATION_FILES.items():
            if config and (name := model_folder.find(file, self.names)):
                return {"quant_method": method} | read_config(self.path / name)
        return None

    @cached_property
    def side_files(self) -> list[Path]:
        """The top-level files that are copied with the weights, such as config and tokenizer."""
        needed = side_files.files_at_top(self.names, self.path.joinpath)
        needed = [name for name in needed if name.lower() not in side_files.QUANTIZATION_FILES]
        usual = dict.fromkeys(map(model_folder.usual_name, needed))
        return [self.path / (model_folder.find(name, self.names) or name) for name in usual]

    @cached_property
    def carried_files(self) -> dict[str, Path]:
        """The side files and the files of needed subfolders, by their names in an output."""
        below = side_files.files_in_subfolders(
            side_files.local_listing(self.path), self.path.joinpath
        )
        top = {model_folder.usual_name(path.name): path for path in self.side_files}
        own = (name for name in below if not side_files.is_foreign_link(self.path, name))
        return {name: self.path / name for name in filter(side_files.is_part, own)} | top

    def copy_side_files(self, folder: Path) -> None:
        """Copy ``carried_files`` to ``folder``, in the encoding that runtimes expect."""
        copy_files(self.carried_files, folder)

    @cached_property
    def shards(self) -> list[SafetensorsFile]:
        """The safetensors files that hold the weights."""
        if not self.path.is_dir():
            return [SafetensorsFile(self.path)]
        model_folder.check_one_model(side_files.local_listing(self.path), self.name)
        index = model_folder.index_among(self.names)
        places = model_folder.read_index(self.path / index) if index else {}
        names = sorted(set(places.values())) or model_folder.weights_among(self.names, self.name)
        shards = {name: SafetensorsFile(self._shard_path(name)) for name in names}
        for tensor, name in places.items():
            if tensor not in shards[name].specs:
                raise FileFormatError(f"{self.path / name} lacks {tensor!r}, which {index} lists")
        return list(shards.values())

    def _shard_path(self, name: str) -> Path:
        path = self.path / (model_folder.find(name, self.names) or name)
        if not os.path.lexists(path):
            raise SourceNotFoundError(f"{self.name} lacks the shard {name}, which its index lists")
        return path

    @cached_property
    def arrays(self) -> dict[str, SafetensorsFile]:
        """The shard that holds each stored array, by the array's name."""
        holders: dict[str, SafetensorsFile] = {}
        for shard in self.shards:
            for name in shard.specs:
                if (first := holders.setdefault(name, shard)) is not shard:
                    raise FileFormatError(
                        f"{name!r} is in both {first.path} and {shard.path}; name one file"
                    )
        return holders

    def stored(self, name: str) -> TensorInfo:
        """Return the shape and dtype of one of the ``arrays``. Raise if it is missing."""
        if name not in self.arrays:
            raise FileFormatError(f"{name} is missing")
        dtype, shape = self.arrays[name].specs[name]
        return TensorInfo(name, shape, dtype)

    @property
    def model_dtype(self) -> str:
        """The config's dtype, for quantized weights that record none. The default is bfloat16."""
        config = self.config or {}
        dtype = config.get("dtype") or config.get("torch_dtype")
        return dtype if dtype in ("float16", "float32") else "bfloat16"


def _quantization_keys(config: Mapping[str, Any]) -> Iterator[str]:
    if config.get("quantization_config"):
        yield "quantization_config"
    if isinstance(mlx := config.get("quantization"), dict) and "bits" in mlx:
        yield "quantization"


def _without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    dropped = {"quantization_config", *_quantization_keys(config)}
    return {
        key: _without_quantization(value)
        if key == "text_config" and isinstance(value, dict)
        else value
        for key, value in config.items()
        if key not in dropped
    }


def copy_files(files: Mapping[str, Path], folder: Path) -> None:
    for name, path in files.items():
        with file_access("copy", path):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_file(folder / name, FileLayout(side_files.side_content(path)), ())


def left_out_notices(source: Source) -> list[str]:
    """Return a notice that names what a model's folder holds and its output will lack."""
    return [notice for origin in dict.fromkeys(source.origins) for notice in _left_out(origin)]


def _left_out(source: Source) -> list[str]:
    listing = side_files.local_listing(source.path)
    if source.remote_files:
        listing = side_files.remote_listing(source.remote_files)
    names = listing("")
    used = [*source.carried_files, *(path.name for path in source.side_files)]
    used += _weight_files(names, source.path.joinpath, source.name)
    used += [name for name in names if model_folder.is_adapter_file(name)]
    left = side_files.left_out(names, used)
    below = side_files.files_in_subfolders(listing, source.path.joinpath)
    left += [name for name in below if not side_files.is_part(name)]
    files = (name for name in [*names, *below] if name[-1] != "/" and name not in left)
    left += [name for name in files if side_files.is_foreign_link(source.path, name)]
    if not left:
        return []
    return [f"Left out {some_of(left, 10)} of {source.name}; copy any that the model needs."]


@dataclass(frozen=True)
class Checkpoint:
    """The tensors of a source, as a reader returns them.

    Attributes:
        source: the files that the tensors are read from.
        format: the name of the source's format.
        tensors: the shape, dtype and scheme of each tensor, by name.
        read: a function that loads one tensor, given its name.
        nbytes: the size of the weight files.
        activations: the scheme of each module whose input runtimes quantize. The value is None if
            no ``Scheme`` describes it.
        kv_cache: likewise, the scheme of each attention module's keys and values.
        read_rows: an optional function that loads a range of a tensor's rows, as a matrix, or as a
            vector if the tensor is one. For a quantized tensor, the range starts at a multiple of
            both 32 and the block height.
        roles: the roles that the files themselves state. The others are inferred from names.
        notices: what the user should know about how the source was read.
        parts: any files beside a single-file source that hold more of its tensors.
        rewritten: the tensors that a rewrite has changed.
        original: the checkpoint before that rewrite, if there was one.
        row_multiples: for some tensors, the number of rows that are cheapest to read together.
        model_config: the model's config, if it is not the source's.
        as_model: a function that returns the same weights under a model library's names and with
            a config, if the format has names and settings of its own.
        decoded: the earlier scheme of each tensor that was quantized, and is now read as floats.
    """

    source: Source
    format: str
    tensors: dict[str, TensorInfo]
    read: Callable[[str], Array | QuantizedTensor]
    nbytes: int
    activations: dict[str, Scheme | None] = field(default_factory=dict)
    kv_cache: dict[str, Scheme | None] = field(default_factory=dict)
    read_rows: Callable[[str, range], Array | QuantizedTensor] | None = None
    roles: dict[str, Role] = field(default_factory=dict)
    notices: tuple[str, ...] = ()
    parts: tuple[Path, ...] = ()
    rewritten: frozenset[str] = frozenset()
    original: "Checkpoint | None" = None
    row_multiples: Mapping[str, int] = field(default_factory=dict)
    model_config: dict[str, Any] | None = None
    as_model: "Callable[[], Checkpoint] | None" = None
    decoded: Mapping[str, Scheme] = field(default_factory=dict)

    @property
    def config(self) -> dict[str, Any] | None:
        """The model's config without its ``quantization_config``, or None if it has no config."""
        config = self.model_config or self.source.config
        return None if config is None else _without_quantization(config)


def is_quantized(checkpoint: Checkpoint) -> bool:
    return any(info.scheme for info in checkpoint.tensors.values())


def roles_of(checkpoint: Checkpoint) -> dict[str, Role]:
    """Return every tensor's role: the one that the files state, or else what its name implies."""
    implied = assign_roles(checkpoint.tensors, checkpoint.config)
    return {name: checkpoint.roles.get(name) or role for name, role in implied.items()}


def checkpoint_files(names: list[str], fetch: Callable[[str], Path], source: str) -> list[str]:
    """Select the safetensors, side files and adapter files that are read from a folder.

    ``names`` holds the relative path of every file. ``fetch(name)`` returns a local copy of one,
    and is called only for small files that list others. ``source`` names the folder in errors.
    """
    listing = side_files.remote_listing(names)
    model_folder.check_one_model(listing, source)
    top = listing("")
    return [
        *side_files.files_at_top(top, fetch),
        *filter(model_folder.is_adapter_file, model_folder.without_spares(top)),
        *filter(side_files.is_part, side_files.files_in_subfolders(listing, fetch)),
        *_weight_files(top, fetch, source),
    ]


def _weight_files(names: Sequence[str], fetch: Callable[[str], Path], source: str) -> list[str]:
    if indexed := model_folder.indexed_files(names, fetch):
        return indexed
    is_any = model_folder.ending_in(model_folder.WEIGHTS, names)
    return model_folder.weights_among(names, source) if is_any else []


def find_source(
    source: str | os.PathLike[str],
    download: bool = True,
    outline: Path | None = None,
    revision: str | None = None,
    **extras: object,
) -> Source:
    """Return the source at a local path, or else have a plugin fetch the source of that name.

    If ``outline`` is an empty folder, the plugin may fetch only the weights' headers into it.
    A plugin is given only those ``extras`` that its function has a parameter for.
    """
    if revision is not None and not (isinstance(revision, str) and revision.strip()):
        raise OptionError(f"a revision is a branch, a tag or a commit, not {revision!r}")
    name = os.fspath(source)
    path = user_path(name)
    with file_access("read", name):
        is_local = bool(name) and (path.exists() or path.is_symlink())
    if is_local:
        if revision is not None:
            raise OptionError(f"{name} is a local path, so it has no revision {revision!r}")
        return Source(name, path)
    if download and name and isinstance(source, str):
        for entry in reversed(registry().entries("sources")):
            taken = extras.keys() & inspect.signature(entry.value).parameters.keys()
            fetched = entry.value(name, revision, outline, **{key: extras[key] for key in taken})
            if isinstance(fetched, Source):
                return fetched
            if isinstance(fetched, str | os.PathLike):
                return Source(name, Path(fetched))
            if fetched is not None:
                raise PluginError(f"the source {entry.name!r} returned {fetched!r}, not a path")
    raise SourceNotFoundError(f"{name or 'an empty path'} does not exist")


def read_source(source: Source) -> Checkpoint:
    checkpoint: Checkpoint | None = registry().ask("readers", source)
    if checkpoint is not None:
        return checkpoint
    described = source.quantization
    method = described.get("quant_method") if isinstance(described, dict) else described
    raise FileFormatError(
        f"{source.name} is already quantized, by {method!r}, which anyquant cannot read; "
        "use the original model"
    )
