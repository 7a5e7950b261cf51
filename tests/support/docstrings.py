"""Finds and runs the examples in the docstrings of the public names."""

import doctest

import anyquant as aq

# The calls that most users need. Each documents its arguments, result and errors, with an example.
MAIN_CALLS = [
    "concat",
    "convert_model",
    "decode",
    "dequantize",
    "dequantize_checkpoint",
    "dequantize_tree",
    "encode",
    "error",
    "export_model",
    "fake_quantize",
    "fake_quantize_tree",
    "get_scheme",
    "load",
    "load_model",
    "load_pretrained",
    "load_tree",
    "matmul",
    "observer",
    "prepare_fp8",
    "prepare_qat",
    "quantize",
    "quantize_checkpoint",
    "quantize_model",
    "quantize_tree",
    "register",
    "save",
    "save_model",
    "use_backend",
]


def examples(*, with_torch):
    """The docstrings that have examples, among those that do or do not import Torch."""
    finder = doctest.DocTestFinder()
    return [
        test
        for name in aq.__all__
        for test in finder.find(getattr(aq, name), name, globs={})
        if test.examples and ("import torch" in test.docstring) == with_torch
    ]


def run(test):
    report = []
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert not runner.run(test, out=report.append).failed, "".join(report)
