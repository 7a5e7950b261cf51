"""The error and the speed of rotations and block codes. Set LLAMA_CPP_PREFIX to include ggml."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import anyquant as aq
from anyquant_plugins.ggml import from_bytes
from anyquant_plugins.ggml.iq.types import TYPES as IQ_TYPES
from cpu import head, row
from peers import ggml
from timing import medians, processor

SHAPE = (4096, 4096)
COMPARED = (
    "int4-g128",
    "int4-g128-h128",
    "q4_k",
    *(f"tcq{bits}" for bits in range(6, 0, -1)),
    *(f"trellis{bits}" for bits in range(6, 1, -1)),
    "binary-row",
)
ROTATED = ("int4-g128-h128", "int8-row-hrow", "mxfp4-h32")


def errors(normal, heavy):
    head("scheme", "bits", "SQNR on normal values, dB", "below the bound", "on Student's t")
    for name in COMPARED:
        q = aq.quantize(normal, name)
        usual, tailed = (
            aq.error(normal, q).sqnr_db,
            aq.error(heavy, aq.quantize(heavy, name)).sqnr_db,
        )
        gap = 6.02 * q.bits_per_value - usual
        row(f"`{name}`", f"{q.bits_per_value:.3f}", f"{usual:.2f}", f"{gap:.2f}", f"{tailed:.2f}")


def rotations(x, threads):
    pool, parts = ThreadPoolExecutor(threads), np.array_split(x, threads)
    head("scheme", "ms", "ms without the rotation", "added time in reads")
    for name in ROTATED:
        contenders = {
            "read": lambda: list(pool.map(np.max, parts)),
            "rotated": partial(aq.quantize, x, name),
            "plain": partial(aq.quantize, x, aq.get_scheme(name).plain),
        }
        read, rotated, plain = medians(contenders, 15).values()
        row(f"`{name}`", f"{rotated:.1f}", f"{plain:.1f}", f"{(rotated - plain) / read:.1f}")


def codecs(x, threads):
    head(
        "codec",
        "encoding, s",
        "in ggml's Q4_K encodings",
        "decoding in copies",
        "one product in float32's",
    )
    for name in (f"{family}{bits}" for bits in range(2, 7) for family in ("tcq", "trellis")):
        contenders = {"ours": partial(aq.quantize, x, name)}
        try:
            contenders["ggml"] = ggml("q4_k", x, threads)
        except ImportError as error:
            print(f"ggml is skipped: {error}")
        times, q = medians(contenders, 1), aq.quantize(x, name)
        ratio = f"{times['ours'] / times['ggml']:.1f}" if "ggml" in times else ""
        uses = {
            "decode": q.dequantize,
            "copy": x.copy,
            "product": partial(aq.matmul, x[:1], q),
            "float32": partial(np.matmul, x[:1], x.T),
        }
        decode, copy, product, floats = medians(uses, 9, pause=0.2).values()
        row(
            f"`{name}`",
            f"{times['ours'] / 1e3:.2f}",
            ratio,
            f"{decode / copy:.1f}",
            f"{product / floats:.1f}",
        )


def iq_types(x, threads):
    head("type", "encoding, s", "times as fast as ggml", "SQNR above ggml's, dB")
    importance = np.exp(np.random.default_rng(0).standard_normal(x.shape[1], np.float32))
    for name in IQ_TYPES:
        ours = partial(aq.quantize, x, name, method="balanced", importance=importance)
        try:
            theirs = ggml(name, x, threads, importance)
        except ImportError as error:
            print(f"ggml is skipped: {error}")
            return
        tensors = ours(), from_bytes(np.concatenate(theirs()), name, x.shape)
        errors = [np.sum((q.dequantize() - x) ** 2 @ importance) for q in tensors]
        times = medians({"ours": ours, "ggml": theirs}, 3)
        speed, gain = times["ggml"] / times["ours"], 10 * np.log10(errors[1] / errors[0])
        row(f"`{name}`", f"{times['ours'] / 1e3:.2f}", f"{speed:.1f}", f"{gain:.2f}")


if __name__ == "__main__":
    rng, count = np.random.default_rng(0), aq.get_num_threads()
    print(f"{processor()}, {count} threads, float32 of shape {SHAPE}")
    values = rng.standard_normal(SHAPE, np.float32)
    errors(values[:512], rng.standard_t(3, (512, SHAPE[1])).astype(np.float32))
    rotations(values, count)
    codecs(values, count)
    iq_types(values[:512], count)
