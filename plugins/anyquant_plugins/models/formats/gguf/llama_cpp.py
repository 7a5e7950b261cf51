"""Runs and decodes GGUF files with llama.cpp's own programs."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import anyquant as aq

PREFIX_VARIABLE = "LLAMA_CPP_PREFIX"
SAVED_RANGE = 16  # The program saves no log-probability further than this below the largest.
PERPLEXITY, QUANTIZE, EMBEDDING = "llama-perplexity", "llama-quantize", "llama-embedding"
_MAGIC = b"_logits_"
_SPARE_SENTENCES = 0, 128, 512, 512, 1024, 1024, 4096
_BATCH_TOKENS = 512


class Predictions(NamedTuple):
    tokens: NDArray[np.int32]  # The shape is (windows, length).
    log_probabilities: NDArray[np.float32]  # These follow each token of a window's second half.


def find_program(name: str) -> str:
    prefix = os.environ.get(PREFIX_VARIABLE)
    folders = os.pathsep.join([str(Path(prefix, "bin")), prefix]) if prefix else None
    if (program := shutil.which(name, path=folders)) is None:
        place = f"in {prefix}, which {PREFIX_VARIABLE} names" if prefix else "on PATH"
        raise aq.BackendError(
            f"running a GGUF file needs llama.cpp, and {name} is not {place}; install "
            f"llama.cpp, and put its programs on PATH or set {PREFIX_VARIABLE} to its folder"
        )
    return program


def predict(model: Path, text: str, length: int, windows: int) -> Predictions:
    """Return the predictions that llama-perplexity saves for the first windows of the text."""
    with TemporaryDirectory() as folder:
        prompt, saved = Path(folder, "text"), Path(folder, "logits")
        prompt.write_text(text, encoding="utf-8", newline="\n")
        options = {
            "--model": model.absolute(),
            "--file": prompt,
            "--ctx-size": length,
            "--batch-size": length,
            "--chunks": windows,
            "--threads": aq.get_num_threads(),
            "--kl-divergence-base": saved,
        }
        _, last_words = _run(PERPLEXITY, *chain(*options.items()))
        predictions = _parsed(saved.read_bytes()) if saved.exists() else None
    if predictions is None:
        raise aq.CheckpointError(f"{PERPLEXITY} gave no predictions for {model.name}: {last_words}")
    return predictions


def embed(model: Path, sentences: Sequence[str]) -> NDArray[np.float32]:
    """Return the mean of each sentence's last hidden states. No sentence may hold a line break."""
    options = {
        "--model": model.absolute(),
        "--ctx-size": _BATCH_TOKENS,  # The program crashes if a batch exceeds the context.
        "--batch-size": _BATCH_TOKENS,
        "--pooling": "mean",
        "--embd-normalize": -1,
        "--embd-output-format": "array",
        "--threads": aq.get_num_threads(),
    }
    # The program prints from a logging thread, which under load can repeat text or lose the end of
    # it at exit. So invalid output is tried again, with spare sentences after the ones that count.
    for spare in _SPARE_SENTENCES:
        prompt = "\n".join([*sentences, *["a"] * spare])
        printed, last_words = _run(EMBEDDING, *chain(*options.items()), "--prompt", prompt)
        rows = re.findall(rb"\[[^][]*\]", printed)
        with suppress(IndexError, ValueError):
            return np.array([json.loads(rows[row]) for row in range(len(sentences))], np.float32)
    raise aq.CheckpointError(f"{EMBEDDING} gave no embeddings for {model.name}: {last_words}")


def decode(model: Path, floats: Path) -> None:
    """Write a float16 copy of the model, which llama.cpp runs without rounding inputs to 8 bits."""
    _run(QUANTIZE, "--allow-requantize", model.absolute(), floats, "F16", aq.get_num_threads())


def _run(program: str, *arguments: object) -> tuple[bytes, str]:
    """Run a program. Return what it printed, and its first error message or its last line."""
    command = [find_program(program), *map(str, arguments)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    lines = done.stderr.decode(errors="replace").strip().splitlines() or ["it printed nothing"]
    reason = next((line for line in lines if "error" in line.lower()), lines[-1])
    if done.returncode:
        raise aq.CheckpointError(f"{program} failed: {reason}")
    return done.stdout, reason


def _parsed(data: bytes) -> Predictions | None:
    start = len(_MAGIC) + 12
    if not data.startswith(_MAGIC) or len(data) < start:
        return None
    length, words, windows = map(int, np.frombuffer(data, np.int32, 3, len(_MAGIC)))
    row = np.dtype([("step", "f4"), ("least", "f4"), ("codes", "u2", words + words % 2)])
    rows_start, count = start + 4 * windows * length, length - 1 - length // 2
    if len(data) != rows_start + windows * count * row.itemsize:
        return None
    tokens = np.frombuffer(data, np.int32, windows * length, start).reshape(windows, length)
    rows = np.frombuffer(data, row, offset=rows_start).reshape(windows, count)
    with np.errstate(invalid="ignore"):  # A broken model saves NaN.
        logs = rows["codes"][..., :words] * rows["step"][..., None] + rows["least"][..., None]
    return Predictions(tokens, logs)
