"""Generate the transformers plugin's table of architectures from the installed transformers.

    python scripts/architecture_table.py [MODEL_TYPE ...]

Each model class is built on the meta device from its default config or, where that is not valid,
from the sweep's tiny one. The first class of each type is built again with each of the config's
switches flipped, to find the layers that only some checkpoints have. Given model types, the script
renews only their entries.
"""

import argparse
import copy
import dataclasses
import json
import sys
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import transformers as hf
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto import modeling_auto

from anyquant_plugins.models.libraries.transformers import architecture, survey
from anyquant_plugins.models.libraries.transformers.description import Description
from anyquant_plugins.models.libraries.transformers.empty_model import build_empty

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from sweep.tiny_configs import tiny_config

TABLE = Path(architecture.__file__).with_name("architectures.json")
# Every expert has the same layers, and a model builds far faster with few of them.
FEW_EXPERTS = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 8)
# These switches change what a model returns or how it runs, but not its tensors.
IDLE_SWITCHES = ("return_dict", "output_", "use_cache", "is_encoder_decoder", "tie_word")


def classes_by_type() -> dict[str, list[str]]:
    found = defaultdict(dict)
    for name, mapping in vars(modeling_auto).items():
        if name.startswith("MODEL_") and name.endswith("_MAPPING_NAMES"):
            for kind, classes in mapping.items():
                found[kind] |= dict.fromkeys([classes] if isinstance(classes, str) else classes)
    return {kind: list(found[kind]) for kind in sorted(found)}


def changed(config, values):
    """Return a copy with these attributes set wherever it or a sub-config has them."""
    config = copy.deepcopy(config)
    for name, value in vars(config).items():
        if isinstance(value, hf.PreTrainedConfig):
            vars(config)[name] = changed(value, values)
        elif name in values and type(value) is type(values[name]):
            vars(config)[name] = values[name]
    return config


def default_config(kind: str):
    return changed(hf.CONFIG_MAPPING[kind](), FEW_EXPERTS)


def describe(cls, config) -> Description:
    model = build_empty(cls, config)
    state = model.state_dict()
    saved = revert_weight_conversion(model, dict(state))
    # A file has either the names that save_pretrained gives or the model's own.
    found = survey.describe(model, saved)
    if saved.keys() != state.keys():
        merge(found, survey.describe(build_empty(cls, config), state))
    return found


def merge(total: Description, other: Description) -> None:
    for name, value in vars(other).items():
        held = getattr(total, name)
        if isinstance(value, dict):
            setattr(total, name, value | held)
        else:
            setattr(
                total, name, sorted({*held, *value}) if isinstance(held, list) else held | value
            )


def describe_type(kind: str, class_names: list[str], config) -> Description:
    tied, total, built = changed(config, {"tie_word_embeddings": True}), Description(), []
    for name in class_names:
        try:
            merge(total, describe(getattr(hf, name), tied))
            built.append(getattr(hf, name))
        except Exception as error:
            print(f"{kind}: {name} is left out: {error!r:.150}", file=sys.stderr)
    for name, value in vars(config).items() if built else ():
        if isinstance(value, bool) and not name.startswith(("_", *IDLE_SWITCHES)):
            try:
                variant = describe(built[0], changed(tied, {name: not value}))
            except Exception:  # Many switches are valid only together with others.
                continue
            merge(total, variant)
    total.ties_by_default = bool(getattr(config, "tie_word_embeddings", False))
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*")
    chosen = parser.parse_args().types
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    warnings.simplefilter("ignore")
    table = json.loads(TABLE.read_text(encoding="utf-8"))["model_types"] if chosen else {}
    for kind, class_names in classes_by_type().items():
        if chosen and kind not in chosen:
            continue
        found = Description()
        for make_config in (
            default_config,
            *(partial(tiny_config, derive=d) for d in (True, False)),
        ):
            try:
                found = describe_type(kind, class_names, make_config(kind))
            except Exception as error:
                print(f"{kind} lacks a config: {error!r:.150}", file=sys.stderr)
                # Such a type wraps other models, whose own entries describe its layers.
                found.classes, found.bypasses_forward = dict.fromkeys(class_names, True), True
            if found.roles:
                break
        if found.classes:
            table[kind] = {key: value for key, value in dataclasses.asdict(found).items() if value}
    # One line for each type keeps the file small, and its changes readable.
    compact = {"separators": (",", ":"), "sort_keys": True}
    lines = ",\n".join(f'"{kind}":{json.dumps(table[kind], **compact)}' for kind in sorted(table))
    text = f'{{"transformers":"{hf.__version__}","model_types":{{\n{lines}\n}}}}\n'
    TABLE.write_text(text, encoding="utf-8")
    print(f"Wrote {len(table)} model types to {TABLE}")


if __name__ == "__main__":
    main()
