"""The recall and the speed of aq.topk, beside faiss's RaBitQ and turbovec.

python benchmarks/search.py --text a.txt b.txt
It needs sentence-transformers, faiss-cpu and turbovec. Recall is measured on the embeddings of the
text's sentences, and speed on random vectors.
"""

import argparse
import re
from functools import partial
from pathlib import Path

import faiss
import numpy as np
import turbovec

import anyquant as aq
from cpu import head, row
from timing import medians, processor

K, QUERIES, WIDTH = 10, 1000, 384
OURS = {1: ["tcq1", "binary-row"], 2: ["tcq2", "int2-row"], 4: ["tcq4", "int4-row"]}


def ours(scheme, x, repeats):
    collection = aq.quantize_vectors(x, scheme)
    q = collection["vectors"] = aq.concat([collection["vectors"]] * repeats)
    return lambda queries: aq.topk(queries, collection, K)[1], q.nbytes / len(q)


def rabitq(kind, bits, x, repeats):
    index = kind(x.shape[1], faiss.METRIC_INNER_PRODUCT, *[32] * kind.__name__.count("Fast"), bits)
    # RaBitQ leaves the random rotation to its caller.
    rotated = faiss.IndexPreTransform(faiss.RandomRotationMatrix(*x.shape[1:] * 2), index)
    rotated.train(x)
    for _ in range(repeats):
        rotated.add(x)
    size = faiss.serialize_index(index).nbytes / index.ntotal
    return lambda queries: rotated.search(queries, K)[1], size


def turbo(bits, x, repeats):
    index = turbovec.TurboQuantIndex(x.shape[1], bits)
    index.calibrate(x[:: max(len(x) // 2048, 1)].copy())
    for _ in range(repeats):
        index.add(x)
    # A vector has its codes and a float32. The index's file also has a large fixed part.
    return lambda queries: index.search(queries, K)[1], x.shape[1] * bits / 8 + 4


def contenders(bits):
    builders = {f"`{name}`": partial(ours, name) for name in OURS[bits]}
    builders["faiss RaBitQ"] = partial(rabitq, faiss.IndexRaBitQ, bits)
    builders["faiss RaBitQ, fast scan"] = partial(rabitq, faiss.IndexRaBitQFastScan, bits)
    return builders | ({"turbovec": partial(turbo, bits)} if bits > 1 else {})


def in_floats(x, queries):
    return np.argpartition(queries @ x.T, -K, axis=1)[:, -K:]


def embedded(paths, model):
    from sentence_transformers import SentenceTransformer

    text = " ".join(Path(path).read_text("utf-8") for path in paths)
    sentences = sorted({own.strip() for own in re.split(r"\.\s|\n", text) if len(own) > 40})
    vectors = SentenceTransformer(model).encode(sentences, normalize_embeddings=True)
    return np.random.default_rng(0).permutation(vectors)


def recalls(vectors):
    queries, x = vectors[:QUERIES], vectors[QUERIES:]
    truth = in_floats(x, queries)
    head("bits", f"{len(x)} vectors", "bytes", f"recall@{K}")
    for bits in OURS:
        for name, build in contenders(bits).items():
            search, size = build(x, 1)
            recall = (search(queries)[:, :, None] == truth[:, None]).sum() / truth.size
            row(bits, name, f"{size:.0f}", f"{recall:.3f}")


def speeds(count, widths):
    random = np.random.default_rng(0)
    # Encoding a tenth of the rows is quicker, and repeating them barely changes a scan's time.
    x, queries = (random.standard_normal((n, WIDTH), np.float32) for n in (count // 10, 100))
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    floats = partial(in_floats, np.tile(x, (10, 1)))
    head("bits", f"{count} vectors", "ms, 1 query", "against float32", "ms, 100", "against float32")
    for bits in widths:
        searches = {name: build(x, 10)[0] for name, build in contenders(bits).items()}
        del searches["faiss RaBitQ"]  # It is many times slower than its fast scan.
        searches["float32"] = floats
        times = [
            medians({name: partial(call, given) for name, call in searches.items()}, runs, 0.2)
            for given, runs in ((queries[:1], 11), (queries, 3))
        ]
        for name in searches:
            pairs = ((ms[name], ms["float32"] / ms[name]) for ms in times)
            row(bits, name, *(f"{number:.1f}" for pair in pairs for number in pair))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", nargs="*", default=[], help="files of several thousand sentences")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--count", type=int, default=10**6)
    parser.add_argument("--bits", nargs="*", type=int, default=list(OURS), help="those to time")
    arguments = parser.parse_args()
    print(f"{processor()}, {aq.get_num_threads()} threads")
    if arguments.text:
        recalls(embedded(arguments.text, arguments.model))
    if arguments.bits:
        speeds(arguments.count, arguments.bits)
