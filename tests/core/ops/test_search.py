"""``aq.topk`` in every library, against sorted scores in float64."""

import numpy as np
import pytest

import anyquant as aq
from anyquant.search import scan
from nearest import assert_nearest, embeddings, values_of
from samples import assert_same_bits, assert_same_tensor, weights

METRICS = ["dot", "cosine", "euclidean"]


def found(xp, *arguments, **options):
    return tuple(map(xp.numpy, aq.topk(*arguments, **options)))


@pytest.mark.parametrize(
    ("scheme", "metric"),
    [
        *(("int4-row", metric) for metric in METRICS),
        *[("tcq2", "cosine"), ("nf4", "dot"), ("int8-asym-g16-h16", "euclidean")],
        *[("fp8-24x50", "dot"), ("binary-row", "euclidean"), ("int8-ch1", "cosine")],
    ],
)
def test_it_finds_the_best_decoded_rows(xp, monkeypatch, scheme, metric):
    monkeypatch.setattr(scan, "PANEL", 64 * 120)
    q, x = aq.quantize(embeddings(200, 64), scheme), embeddings(6, 64, seed=1)
    scores, rows = found(xp, xp(x.reshape(2, 3, 64)), q._map(xp), 3, metric=metric)
    assert (scores.shape, scores.dtype, rows.dtype.kind) == ((2, 3, 3), np.float32, "i")
    assert_nearest(scores.reshape(6, 3), rows.reshape(6, 3), x, values_of(q), metric)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("wider", [None, "int8-row"])
def test_rescoring_gives_the_order_of_the_wider_copy(xp, metric, wider):
    vectors, x = embeddings(60, 40), embeddings(3, 40, seed=1)
    collection = aq.quantize_vectors(vectors, "binary-row")
    collection = {"vectors": collection["vectors"]._map(xp), "centre": xp(collection["centre"])}
    copy, allowed = aq.quantize(vectors, wider) if wider else vectors, np.arange(60) % 3 > 0
    options = {"rescore": copy._map(xp) if wider else xp(copy), "allowed": xp(allowed, "bool")}
    result = found(xp, xp(x), collection, 4, metric=metric, candidates=60, **options)
    assert_nearest(*result, x, values_of(copy), metric, allowed)


def test_ties_go_to_the_first_row_and_a_nan_is_not_hidden(xp):
    vectors = np.ones((400, 8), np.float32)
    vectors[300, 2], vectors[350] = np.nan, 2
    q = aq.quantize(vectors, "int4-row", nonfinite="propagate")._map(xp)
    scores, rows = found(xp, xp(np.ones(8, np.float32)), q, 4)
    assert rows.tolist() == [300, 350, 0, 1]
    np.testing.assert_allclose(scores, [np.nan, 16, 8, 8], rtol=1e-6)


@pytest.mark.slow_on("jax")
def test_a_collection_has_the_same_bits_in_every_library(xp):
    vectors = embeddings(9, 50)
    ours, expected = aq.quantize_vectors(xp(vectors), "tcq1"), aq.quantize_vectors(vectors, "tcq1")
    assert_same_bits(xp.numpy(ours["centre"]), expected["centre"])
    assert_same_tensor(ours["vectors"], expected["vectors"])


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("scheme", ["tcq2", "int4-g32", "int4-asym-row", "int8", "mxfp4"])
def test_a_collection_stands_for_its_rows_plus_its_centre(scheme, metric):
    collection, x = aq.quantize_vectors(embeddings(90, 50), scheme), embeddings(4, 50, seed=1)
    assert_nearest(*aq.topk(x, collection, 5, metric=metric), x, values_of(collection), metric)


def test_a_collection_keeps_lengths_and_finds_more_neighbours():
    vectors, x = embeddings(1000, 128), embeddings(200, 128, seed=1)
    collection, truth = aq.quantize_vectors(vectors, "binary-row"), aq.topk(x, vectors, 10)[1]
    lengths = np.linalg.norm(vectors - collection["centre"], axis=1)
    np.testing.assert_allclose(np.linalg.norm(collection["vectors"], axis=1), lengths, 1e-5)

    def recall(q):
        return (aq.topk(x, q, 10)[1][:, :, None] == truth[:, None]).sum() / truth.size

    assert recall(collection) > recall(aq.quantize(vectors, "binary-row"))
    later = aq.quantize_vectors(vectors[:5], like=collection)
    assert_same_tensor(later["vectors"], collection["vectors"][:5])


@pytest.mark.parametrize("scheme", ["int2-row", "int2-g64", "uint2-row", "int3-row", "int3"])
def test_the_default_below_4_bits_beats_one_bit_fewer(scheme):
    x = np.random.default_rng(0).standard_normal((64, 384), np.float32)
    least = 6 if "2" in scheme else 12  # The best for one bit fewer is 4.4 or 9.3 dB.
    for _ in range(2):  # A small call is planned once, and then repeated.
        assert aq.error(x, aq.quantize(x, scheme)).sqnr_db > least
    assert_same_bits(aq.fake_quantize(x, scheme), aq.quantize(x, scheme).dequantize())


def test_k_is_lowered_to_the_rows_that_there_are():
    q, x = aq.quantize(weights((5, 8)), "int8-row"), weights((2, 8))
    assert aq.topk(x, q, 10**18)[1].shape == (2, 5)
    assert aq.topk(x, q, 3, allowed=np.arange(5) == 4)[1].tolist() == [[4], [4]]
    assert aq.topk(x, q, 3, allowed=np.zeros(5, bool))[0].shape == (2, 0)
    assert aq.topk(x, q[:0], 3)[1].shape == (2, 0)
    assert aq.topk(x[:0], q, 3)[1].shape == (0, 3)


def test_zeros_have_no_angle():
    q = aq.quantize(np.float32([[0] * 64, [-1] * 64]), "tcq2")
    scores, rows = aq.topk(np.float32([[1] * 64, [0] * 64]), q, 1, metric="cosine")
    assert (scores.tolist(), rows.tolist()) == ([[0], [0]], [[0], [0]])


def test_a_transposed_matrix_and_quantized_queries_are_searched():
    q, x = aq.quantize(weights((64, 128)), "tcq3").T, aq.quantize(weights((3, 64), seed=1), "int8")
    assert_nearest(*aq.topk(x, q, 4), x.dequantize(), values_of(q), "dot")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"k": 0}, aq.OptionError, "positive integer"),
        ({"k": 2.0}, aq.OptionError, "positive integer"),
        ({"metric": "l3"}, aq.OptionError, "metric"),
        ({"candidates": 9}, aq.OptionError, "needs rescore"),
        ({"queries": weights(7)}, aq.ShapeError, "rows of 8"),
        ({"queries": np.full(8, np.inf)}, aq.NonFiniteError, "a query"),
        ({"queries": [1.0] * 8}, aq.DTypeError, "expected an array"),
        ({"q": weights(8)}, aq.ShapeError, "in each row"),
        ({"q": {"rows": weights((5, 8))}}, aq.OptionError, "pass one of 'rows'"),
        ({"allowed": np.arange(5)}, aq.DTypeError, "a boolean for each row"),
        ({"allowed": np.ones(4, bool)}, aq.ShapeError, "for 5 rows"),
        ({"rescore": weights((4, 8))}, aq.ShapeError, "rescore has"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    arguments = {"queries": weights(8), "q": aq.quantize(weights((5, 8)), "int8"), "k": 2}
    with pytest.raises(error, match=message):
        aq.topk(**arguments | changes)


@pytest.mark.needs("dask")
def test_each_chunk_of_a_dask_array_is_searched_by_itself(monkeypatch):
    da = pytest.importorskip("dask.array")
    vectors, x, heights = embeddings(100, 64), embeddings(3, 64, seed=1), []
    collection = aq.quantize_vectors(da.from_array(vectors, chunks=(40, 64)), "tcq2")
    original = scan._panels
    monkeypatch.setattr(scan, "_panels", lambda q, n: heights.append(len(q)) or original(q, n))
    scores, rows = aq.topk(x, collection, 3, allowed=da.arange(100, chunks=30) % 60 == 30)
    assert not heights
    scores, rows = da.compute(scores, rows, scheduler="synchronous")
    assert sorted(heights) == [20, 40, 40]
    assert np.sort(rows).tolist() == [[-1, 30, 90]] * 3
    assert np.isneginf(scores[:, 2]).all()


@pytest.mark.needs("jax")
def test_it_runs_under_jit():
    jax = pytest.importorskip("jax")
    q, x = aq.quantize(embeddings(200, 64), "int4-row").to("jax"), embeddings(3, 64, seed=1)
    result = jax.jit(lambda x, q: aq.topk(x, q, 3))(x, q)
    assert_nearest(*map(np.asarray, result), x, values_of(q), "dot")
