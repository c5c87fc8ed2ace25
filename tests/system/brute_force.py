"""Search in float64, and the bound within which docs/search.md promises to agree with it."""

import numpy as np


def exact_merits(rows, query, metric):
    """Scores, negated for distances so that more is better, and the error that each may have."""
    if metric == "hamming":
        unequal = np.unpackbits(rows.astype("u1") ^ query, axis=1)
        return -unequal.sum(axis=1, dtype=float), np.zeros(len(rows))
    query = query.astype(float)
    with np.errstate(all="ignore"):
        if metric == "l2":
            merits = -np.linalg.norm(rows - query, axis=1)
            scale = -merits
        else:
            if metric == "cosine":
                query /= abs(query).max() or 1
            merits = (rows * query).sum(axis=1)
            scale = np.linalg.norm(rows, axis=1) * np.linalg.norm(query)
            if metric == "cosine":
                merits, scale = np.where(scale == 0, merits, merits / scale), 1
        # The second term is doubled, for NumPy's own error.
        error = abs(merits) * 2**-24 + 2 * scale * (len(query) + 2) * 2**-52 + 2**-149
        merits = np.where(np.isinf(merits.astype("f4")), merits * np.inf, merits)
    return merits, np.where(np.isfinite(merits) & np.isfinite(error), error, 0)


def check(answer, rows, queries, k, metric="dot", mask=True, bias=None):
    scores, found = answer
    assert (scores.dtype, found.dtype) == (np.float32, np.int64)
    assert scores.shape == found.shape == (*queries.shape[:-1], k)
    rows = rows.astype(float, copy=False)
    sign = -1 if metric in ("l2", "hamming") else 1
    given = (sign * scores).reshape(-1, k).astype(float)
    masks = np.broadcast_to(mask, (len(given), len(rows)))
    for query, merits, numbers, taken in zip(
        queries.reshape(len(given), -1), given, found.reshape(-1, k), masks, strict=True
    ):
        exact, error = exact_merits(rows, query, metric)
        if bias is not None:
            exact = exact + sign * bias.astype("f4")
            error = error + np.where(np.isfinite(exact), abs(exact) + error, 0) * 2**-24
        candidates = taken & ~np.isnan(exact)
        count = min(k, candidates.sum())
        assert (numbers[count:] == -1).all() and (merits[count:] == -np.inf).all()
        merits, numbers = merits[:count], numbers[:count]
        assert (numbers >= 0).all() and candidates[numbers].all() and len(set(numbers)) == count
        assert (merits >= (exact - error)[numbers]).all(), (merits, exact[numbers])
        assert (merits <= (exact + error)[numbers]).all(), (merits, exact[numbers])
        np.testing.assert_array_equal(np.lexsort((numbers, -merits)), np.arange(count))
        candidates[numbers] = False
        if candidates.any():
            assert (exact - error)[candidates].max() <= merits[-1], "a better row was left out"
