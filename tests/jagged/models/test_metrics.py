"""`ranking_metrics` against the reference, and against scikit-learn."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jagged_support import index_dtypes, seeds
from scipy import sparse
from support import host, on

from jagged import JaggedTensor, ranking_metrics, reference


@given(seeds, st.integers(0, 12), st.integers(1, 8), index_dtypes)
def test_metrics_match_the_reference(device, seed, count, k, dtype):
    rng = np.random.default_rng(seed)
    ids = np.append(rng.integers(0, np.iinfo(dtype).max, 9), -1).astype(dtype)
    ranked = rng.choice(ids, (count, k))
    truth = [rng.choice(ids, length) for length in rng.integers(0, 12, count)]
    arguments = on(device, ranked), JaggedTensor.from_dense(truth).to(device)
    means = ranking_metrics(*arguments)
    assert list(means) == ["recall", "precision", "ndcg", "mrr", "hit_rate"]
    for name, found in ranking_metrics(*arguments, per_query=True).items():
        expected = [
            reference.ranking_metrics(row, bag)[name] if (bag >= 0).any() else np.nan
            for row, bag in zip(ranked, truth)
        ]
        np.testing.assert_allclose(host(found), expected, rtol=1e-12)
        mean = np.nan if np.isnan(expected).all() else np.nanmean(expected)
        np.testing.assert_allclose(means[name], mean, rtol=1e-12)


def test_metrics_match_scikit_learn():
    metrics = pytest.importorskip("sklearn.metrics")
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(50, 30))
    relevant = rng.random((50, 30)) < rng.uniform(0.05, 0.5, (50, 1))
    relevant[:, 0] = True
    order = np.argsort(-scores)
    shown = np.argsort(order) < 7
    found = ranking_metrics(order[:, :7], sparse.csr_array(relevant))
    assert found["ndcg"] == pytest.approx(metrics.ndcg_score(relevant, scores, k=7))
    assert found["recall"] == pytest.approx(metrics.recall_score(relevant, shown, average="samples"))
    assert found["precision"] == pytest.approx(metrics.precision_score(relevant, shown, average="samples"))
    # With one relevant item, these two are the hit rate and the reciprocal rank.
    one = rng.integers(0, 30, 50)
    hit_rate = metrics.top_k_accuracy_score(one, scores, k=7, labels=range(30))
    assert ranking_metrics(order[:, :7], one)["hit_rate"] == pytest.approx(hit_rate)
    mrr = metrics.label_ranking_average_precision_score(np.eye(30)[one], scores)
    assert ranking_metrics(order, one)["mrr"] == pytest.approx(mrr)


@pytest.mark.parametrize(
    ("message", "ranked", "truth"),
    [
        ("truth has 1 bags, but there are 2", [[1], [2]], [[1]]),
        ("ranked must be integers", [[0.5]], [[1]]),
        ("ranked must be 2-D", [1, 2], [[1]]),
        ("ranked has shape", [[]], [[1]]),
        ("truth holds text", [[1]], [["fig"]]),
    ],
)
def test_errors_name_the_argument(message, ranked, truth):
    with pytest.raises((TypeError, ValueError), match=message):
        ranking_metrics(ranked, truth)
