"""A tiny text encoder in ONNX, with its tokenizer, in the layout of the Hub."""

import json

from tokenizers import Tokenizer, models, pre_tokenizers, processors

from anyquant_plugins.models.data.sample_inputs import SENTENCES
from onnx_models import build, normal

WORDS = ["[UNK]", "[CLS]", *sorted({word for text in SENTENCES for word in text.split()})]
LAYERS = """
    x = Gather(table, input_ids)
    q = MatMul(x, query)
    k = MatMul(x, key)
    biased = Add(bias, q)
    mixed = Add(biased, k)
    last_hidden_state = MatMul(mixed, out)
"""


def encoder(folder, more_inputs="", **changed):
    (folder / "onnx").mkdir(parents=True)
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A", None, [("[CLS]", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": "bert"}))
    text = f"""g (int64[N, T] input_ids, int64[N, T] attention_mask{more_inputs})
        => (float[N, T, 64] last_hidden_state) {{ {LAYERS} }}"""
    shapes = {
        "table": (200, 63),
        "query": (63, 64),
        "key": (63, 64),
        "out": (64, 64),
        "bias": (64,),
    }
    weights = {name: normal(*shape, seed=len(name)) for name, shape in shapes.items()}
    return build(folder / "onnx" / "model.onnx", text, **weights | changed)


def write_words(path, count=5000):
    path.write_text(" ".join(WORDS[2 + at * at % (len(WORDS) - 2)] for at in range(count)))
    return path
