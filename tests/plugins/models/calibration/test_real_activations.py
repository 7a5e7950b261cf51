"""Streaming mse on a real model's activations, beside torch.ao's HistogramObserver."""

import inspect
import textwrap

import pytest
import torch
import transformers as hf
from torch.ao.quantization import HistogramObserver

import anyquant as aq

pytestmark = pytest.mark.needs("torch", "transformers")

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def activations():
    model, tokenizer = hf.AutoModel.from_pretrained(MODEL), hf.AutoTokenizer.from_pretrained(MODEL)
    found = {}
    for name, module in model.encoder.named_modules():
        if name.endswith(("query", "dense")):
            batches = found[name] = []
            module.register_forward_pre_hook(lambda _, x, into=batches: into.append(x[0]))
    with torch.no_grad():
        for text in textwrap.wrap(inspect.getdoc(hf.GenerationConfig), 600)[:8]:
            model(**tokenizer(text, return_tensors="pt"))
    return found


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("uint8", {}),
        ("uint4", {"quant_min": 0, "quant_max": 15}),
        ("int8", {"dtype": torch.qint8, "qscheme": torch.per_tensor_symmetric}),
    ],
)
def test_no_layer_has_more_error_than_under_torch(activations, scheme, options):
    ratios = {}
    for name, batches in activations.items():
        ours, theirs = aq.observer("mse", scheme), HistogramObserver(**options)
        for batch in batches:
            ours.update(batch.numpy())
            theirs(batch)
        x = torch.cat(batches, dim=1).numpy()
        given = aq.Params(*(float(part) for part in theirs.calculate_qparams()))
        errors = [aq.error(x, aq.quantize(x, scheme, params=p)).mse for p in (ours.params(), given)]
        ratios[name] = errors[0] / errors[1]
    print(sorted(ratios.values()))
    assert max(ratios.values()) <= 1
