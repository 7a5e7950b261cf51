"""The hooks through which other plugins extend the toolkit."""

from anyquant.registry.hookspecs import Register, entry_kind, instance_of, subclass_of


@entry_kind("a LayerMethod class", subclass_of("anyquant.extend:LayerMethod"), argument="method")
def anyquant_layer_methods(register: Register) -> None:
    """Register a ``LayerMethod`` class: a method that needs a model and calibration data."""


@entry_kind("a BlockMethod class", subclass_of("anyquant.extend:BlockMethod"), argument="method")
def anyquant_block_methods(register: Register) -> None:
    """Register a ``BlockMethod`` class: a method that tunes the layers of a block together."""


@entry_kind("a Rewrite class", subclass_of("anyquant.extend:Rewrite"), argument="method")
def anyquant_rewrites(register: Register) -> None:
    """Register a ``Rewrite`` class: a method that changes weights, but not the model's function."""


@entry_kind("a function")
def anyquant_sources(register: Register) -> None:
    """Register ``fetch(name, revision, outline)``, which downloads a source that is not local.

    It returns the path of a local copy, or None for a name that it does not recognize. In a dry
    run, ``outline`` is an empty folder that it may fill with weight files that hold only headers.
    """


@entry_kind("a function")
def anyquant_readers(register: Register) -> None:
    """Register ``reader(source)``, which returns a ``Checkpoint``, or None for other formats."""


@entry_kind("a function")
def anyquant_corpus_readers(register: Register) -> None:
    """Register ``reader(name, path)``, which returns a ``Corpus``, or None for other formats."""


@entry_kind(
    "a Conventions object", instance_of("anyquant.extend:Conventions"), singular="conventions"
)
def anyquant_conventions(register: Register) -> None:
    """Register ``Conventions``, which describe how a model library names its layers."""


@entry_kind("a function")
def anyquant_loaders(register: Register) -> None:
    """Register ``loader(checkpoint, device)``, which returns a ``LanguageModel``.

    It returns None for a checkpoint that it does not recognize.
    """


@entry_kind("a Runtime object", instance_of("anyquant.extend:Runtime"))
def anyquant_runtimes(register: Register) -> None:
    """Register a ``Runtime``, which knows how one library or engine loads checkpoints."""


@entry_kind("an Exporter object", instance_of("anyquant.extend:Exporter"))
def anyquant_exporters(register: Register) -> None:
    """Register an ``Exporter``."""


@entry_kind(
    "a GgufFamily object", instance_of("anyquant.extend:GgufFamily"), singular="gguf_family"
)
def anyquant_gguf_families(register: Register) -> None:
    """Register a ``GgufFamily`` under a ``model_type``, so that such models are written as GGUF."""
