"""llama.cpp's programs, from the installation that LLAMA_CPP_PREFIX names."""

import json
import os
import re
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np


class Scores(NamedTuple):
    perplexity: float
    tokens: np.ndarray  # (chunks, length); without the BOS that replaces each chunk's first
    log_probabilities: np.ndarray  # of what follows each token of a chunk's second half


def run(program, *arguments, text=""):
    path = Path(os.environ["LLAMA_CPP_PREFIX"]) / "bin" / f"llama-{program}"
    command = [path, *map(str, arguments)]
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
    output, log = (stream.decode(errors="replace") for stream in (done.stdout, done.stderr))
    assert done.returncode == 0, log[-2000:]
    return output, log


def run_until(pattern, program, *arguments):
    """Repeats a program, which can exit before its logging thread has printed the last lines."""
    for attempt in range(40):
        time.sleep(attempt / 20)
        printed = "".join(run(program, *arguments))
        if found := re.search(pattern, printed):
            return found
    raise AssertionError(printed[-2000:])


def tokenize(model, text):
    output, _ = run("tokenize", "-m", model, "--ids", "--no-escape", "--stdin", text=text)
    return json.loads(output)


def quantize(source, output, scheme, *arguments, threads=1):
    """At the tensor types that anyquant chooses."""
    tables = ("--token-embedding-type", "q8_0", "--output-tensor-type", "q8_0")
    layers = ("--tensor-type", f"blk={scheme}")  # with --pure it would not fall back
    run("quantize", *tables, *layers, *arguments, source, output, scheme, threads)


def _text_options(model, text_file, length, chunks, threads=1):
    sizes = ("-c", length, "-b", length, "--chunks", chunks, "-t", threads)
    return "-m", model, "-f", text_file, *sizes, "--no-escape", "--fit", "off"


def over_text(program, model, text_file, length, chunks, *arguments, threads=1):
    """What llama-perplexity or llama-imatrix prints."""
    options = _text_options(model, text_file, length, chunks, threads)
    return "".join(run(program, *options, *arguments))


def score(model, text_file, length=64, chunks=3, flags=()):
    saved = model.with_suffix(".logits")
    options = *_text_options(model, text_file, length, chunks), *flags, "--save-all-logits", saved
    estimate = run_until(r"Final estimate: PPL = ([\d.]+)", "perplexity", *options)
    data = saved.read_bytes()
    saved.unlink()
    length, words, chunks = map(int, np.frombuffer(data, np.int32, 3, 8))
    tokens = np.frombuffer(data, np.int32, chunks * length, 20).reshape(chunks, length)
    row = np.dtype([("step", "f4"), ("least", "f4"), ("codes", "u2", words + words % 2)])
    rows = np.frombuffer(data, row, offset=20 + tokens.nbytes).reshape(chunks, -1)
    logs = rows["codes"][..., :words] * rows["step"][..., None] + rows["least"][..., None]
    return Scores(float(estimate[1]), tokens, logs)


def tensor_types(path):
    return {t.name: t.tensor_type.name.lower() for t in gguf.GGUFReader(path).tensors}


def planned_types(floats, name, matrix=None):
    """The type that llama-quantize would give each tensor."""
    flags = ["--imatrix", matrix] if matrix else []
    log = "".join(run("quantize", "--dry-run", *flags, floats, name))
    lines = re.findall(r"\] (\S+) +- \[.*?type = +(\w+),([^\[]*)", log)
    return {
        tensor: (re.findall(r"MiB \((\w+)\)", rest) or [kind])[0].lower()
        for tensor, kind, rest in lines
    }


def metadata(path):
    """Return the entries that describe the model, without the record of its quantization."""
    fields, others = gguf.GGUFReader(path).fields, ("GGUF.", "anyquant.")
    return {key: field.contents() for key, field in fields.items() if not key.startswith(others)}
