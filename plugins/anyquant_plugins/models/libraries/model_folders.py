"""What the folders of transformers, sentence-transformers and diffusers hold beside the weights."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from anyquant import FileFormatError
from anyquant.storage.regular_files import open_regular
from anyquant_plugins.models.checkpoint.sources.model_folder import within_folder
from anyquant_plugins.models.policy.conventions import Conventions

_MODULES = "modules.json"
_LARGEST_MODULE_LIST = 2**20
_TEMPLATES = "additional_chat_templates/"
# A processor saves each tokenizer or image processor after its first in a subfolder.
_PROCESSOR_PART = re.compile(r"(\w+_)?(tokenizer|processor|feature_extractor)/")
# Each of these subfolders is needed where the file that it maps to is present.
_NEEDED_WITH = {
    "language_model/": "alphabet.json",
    "speaker_embeddings/": "speaker_embeddings_path.json",
}
# People keep secrets and training data beside a model, so only these names are copied.
_SIDE_FILE = re.compile(
    r"(params|modules|config_sentence_transformers|speaker_embeddings_path)\.json"
    r"|(\w*generation|\w*processor|\w*tokenizer|feature_extractor|sentence_[\w-]+|scheduler"
    r"|open_clip|router)_config\.json|chat_template\.(json|jinja)"
    r"|(tokenizer|tekken|added_tokens|special_tokens_map|normalizer|alphabet|byte_maps|emoji"
    r"|word_shape|word_pronunciation|(entity_|target_)?vocab|vocab-src|vocab-tgt)\.json"
    r"|(vocab|merges|dict)\.txt|.*(tokenizer|piece|spm|bpe|tiktoken).*\.model|.+\.(spm|tiktoken)"
    r"|bpe\.codes|\w+\.(tokenizer|vocab)|tokenizer\.model\.v\w+"
)
_SPARE = re.compile(
    r"(onnx|openvino|coreml|original|runs|logs|wandb|__pycache__|checkpoint-\d+|global_step\d+)/"
    r"|(tf_model.*\.h5|flax_model.*\.msgpack|rust_model\.ot|.*\.(tflite|mlmodel))"
    r"|training_args\.bin|(optimizer|scheduler|scaler)\.pt|rng_state(_\d+)?\.pth"
    r"|events\.out\.tfevents.*"
)
_SPARE_BESIDE_SAFETENSORS = re.compile(
    r"(diffusion_)?pytorch_model.*\.bin(\.index.*\.json)?|.*\.(onnx|onnx_data|gguf|ckpt)"
)
# diffusers and transformers put a variant such as "fp16" before or after the shard's number.
_WEIGHTS = re.compile(
    r"(?P<stem>model|diffusion_pytorch_model)(?P<before>\.\w+)?(-\d+-of-\d+)?(?P<after>\.\w+)?"
    r"\.safetensors(\.index(?P<index>\.\w+)?\.json)?"
)


class FolderConventions(Conventions):
    """Tells the parts of a model from other copies of its weights, and from training's files."""

    def is_model_file(self, name: str) -> bool:
        return name in (_MODULES, "config_sentence_transformers.json")

    def is_loaded_file(self, name: str) -> bool:
        return name == _MODULES or (name.startswith(_TEMPLATES) and name.endswith(".jinja"))

    def is_side_file(self, name: str) -> bool:
        return _SIDE_FILE.fullmatch(name) is not None

    def side_folders(self, names: Sequence[str], fetch: Callable[[str], Path]) -> list[str]:
        folders = [
            name[:-1]
            for name in names
            if name == _TEMPLATES
            or _PROCESSOR_PART.fullmatch(name)
            or _NEEDED_WITH.get(name) in names
        ]
        lists = (read_modules(fetch(name)) for name in names if name.lower() == _MODULES)
        return folders + [str(folder) for modules in lists for _, folder in modules if folder.parts]

    def spare_files(self, names: Sequence[str]) -> list[str]:
        weights = [match for name in names if (match := _WEIGHTS.fullmatch(name.lower()))]
        variants = {file[0] for file in weights if file["before"] or file["after"] or file["index"]}
        plain = {file["stem"] for file in weights if file[0] not in variants}
        spare = {file[0] for file in weights if file[0] in variants and file["stem"] in plain}
        patterns = [_SPARE, _SPARE_BESIDE_SAFETENSORS] if weights else [_SPARE]
        return [
            name
            for name in names
            if name.lower() in spare or any(rule.fullmatch(name.lower()) for rule in patterns)
        ]

    def is_pipeline(self, names: Sequence[str]) -> bool:
        return "model_index.json" in names


def read_modules(path: Path) -> list[tuple[Any, PurePosixPath]]:
    """Return the type and the folder of each module in sentence-transformers' list of them."""
    with open_regular(path) as file:
        try:
            modules = json.loads(file.read(_LARGEST_MODULE_LIST))
        except (ValueError, RecursionError) as error:
            raise FileFormatError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise FileFormatError(f"{path} is not a list of modules")
    return [(module.get("type"), _subfolder(module.get("path"), path)) for module in modules]


def _subfolder(name: object, modules: Path) -> PurePosixPath:
    folder = within_folder(name)
    if folder is None or any(step.startswith(".") for step in folder.parts):
        raise FileFormatError(
            f"{modules} names {name!r:.80}, which is not a subfolder of the model"
        )
    return folder


CONVENTIONS = FolderConventions()
