"""Answers to the course's exercises that their checks must refuse, by the name that the exercise defines.

A pair `(old, new)` is an edit of the solution. A lone string is an expression that the answer returns.
"""

WRONG_ANSWERS = {
    "bags_of_keys": {
        "confuses keys with samples": "(np.array(order)[:, None] + np.arange(stride) * stride).ravel()",
        "takes the keys for the stride": ("* stride", "* (max(order) + 1)"),
        "fits only the lesson's batch": ("* stride", "* 3"),
        "goes sample by sample": (".ravel()", ".T.ravel()"),
        "sorts the keys": ("np.array(order)", "np.sort(order)"),
    },
    "pad": {
        "is no kernel": ("@numba.njit\n", ""),
        "cuts no bag": ("min(offsets[bag + 1] - offsets[bag], width)", "offsets[bag + 1] - offsets[bag]"),
        "keeps the last values": ("offsets[bag] + i]", "max(offsets[bag], offsets[bag + 1] - width) + i]"),
        "makes integers": ("values.dtype", "np.int64"),
        "makes float64": ("values.dtype", "np.float64"),
    },
    "minibatch": {
        "reads the size": "on_gpu.index_select(picks)",
        "selects on the host": "on_gpu.to('cpu').index_select(picks).to('cuda')",
        "confuses keys with samples": ("lengths[:, picks]", "lengths[picks]"),
        "counts a repeat once": ("lengths[:, picks]", "lengths[:, np.unique(picks)]"),
        "claims a permutation": "on_gpu.index_select(picks, is_permutation=True)",
    },
    "weighted_lookup": {
        "ignores the weights": "lookup(table, ids, offsets)",
        "takes a weight for each row": ("weights[i]", "weights[ids[i]]"),
        "mishandles empty bags": "np.add.reduceat(weights[:, None] * table[ids], offsets[:-1])",
        "writes to the table": ("    return out", "    table[ids] *= weights[:, None]\n    return out"),
        "calls tbe": "__import__('tbe').embedding_bag(table, ids, offsets, per_sample_weights=weights)",
    },
    "mean_gradient": {
        "falls into NumPy's trap": ("np.add.at(total, ids, ", "total[ids] += ("),
        "does not divide": (" / lengths[bag_of, None]", ""),
        "stops at the last id": ("(num_rows,", "(ids.max() + 1,"),
        "loops": "table_gradient(grad / lengths.clip(1)[:, None], ids, np.r_[0, lengths.cumsum()], num_rows)",
    },
    "end_of_run": {
        "looks before place 0": ("i > 0 and ", ""),
        "runs off the end": ("i < len(pairs) and ", ""),
        "compares whole pairs": (" >> shift", ""),
        "has the lesson's shift": (">> shift", ">> SHIFT"),
        "gives the last place": ("return i", "return i - 1"),
        "reads every pair": ("    row = ", "    pairs = [pairs[j] for j in range(len(pairs))]\n    row = "),
    },
    "after_the_cut": {
        "takes the last lines": "np.arange(len(ratings)) >= 0.9 * len(ratings)",
        "cuts each user": "ratings.groupby('user')['time'].rank(pct=True) > 0.9",
        "cuts the span of time": "ratings['time'] > 0.9 * ratings['time'].max()",
        "holds out the first tenth": "ratings['time'] < ratings['time'].quantile(0.1)",
    },
    "pairwise_loss": {
        "has a gradient that overflows": (
            "np.exp(margins - losses)",
            "np.exp(margins) / (1 + np.exp(margins))",
        ),
        "has a loss that overflows": ("np.logaddexp(0, margins)", "np.log1p(np.exp(margins))"),
        "clips the margins": ("    losses = ", "    margins = margins.clip(-50, 50)\n    losses = "),
        "divides by the samples": ("margins.size", "len(margins)"),
        "has the wrong sign": ("scores[:, 1:] - scores[:, :1]", "scores[:, :1] - scores[:, 1:]"),
        "is the softmax": "softmax_loss(scores)",
    },
    "WarmSGD": {
        "ignores g": (" * g", ""),
        "ignores w": ("w - ", "-"),
        "ignores lr": ("self.lr *", "0.1 *"),
        "ignores warmup": ("self.warmup", "4"),
        "climbs for ever": ("min(1, t / self.warmup)", "t / self.warmup"),
        "cannot be fused": ("* g", "* np.array([g[i] for i in range(len(g))])"),
    },
    "VisitsAdam": {
        "corrects by t": ("**visits", "**t"),
        "has eps under the root": (")) + 1e-8)", ") + 1e-8))"),
        "ignores lr": ("self.lr *", "0.01 *"),
        "stores the corrected m": ("direction, m,", "direction, m / (1 - 0.9**visits),"),
        "calls the library": "Adam(self.lr, rowwise_bias_correction=True).rule(t, w, g, m, v, visits)",
    },
    "click_loss": {
        "overflows": ("softplus(logit)", "np.log(1 + np.exp(logit))"),
        "ignores the label": ("clicked * logit", "logit"),
        "swaps the labels": ("clicked * logit", "(1 - clicked) * logit"),
    },
    "quantized_lookup": {
        "is no kernel": ("@numba.njit\n", ""),
        "leaves out the lows": (" + low", ""),
        "takes a scale for each place": ("scales[ids[i]]", "scales[i]"),
        "has the lesson's dim": ("codes.shape[1]", "DIM"),
    },
    "cached_share": {
        "does not sort": ("np.sort(popularity)[::-1]", "popularity"),
        "does not divide": (" / popularity.sum()", ""),
        "counts a part of a row": ("size // ROW_BYTES", "-(-size // ROW_BYTES)"),
        "takes no rows for all": "np.sort(popularity)[-(size // ROW_BYTES) :].sum() / popularity.sum()",
    },
    "mean_kernel": {
        "sums": "pool_on_gpu",
        "has no spare threads": ("if bag < out.shape[0]:", "if True:"),
        "divides by zero": ("max(offsets[bag + 1] - offsets[bag], 1)", "(offsets[bag + 1] - offsets[bag])"),
        "has the lesson's dim": ("out.shape[1]", "DIM"),
        "does all in every thread": ("if bag < out.shape[0]:", "for bag, column in np.ndindex(out.shape):"),
    },
    "group_totals": {
        "sums with no shuffle": "Register(value.numbers.reshape(-1, lanes).sum(axis=1).repeat(lanes))",
        "sums the whole warp": ("lanes // 2", "16"),
        "shuffles from each lane": "sum((value.shuffle_xor(d) for d in range(1, lanes)), value)",
    },
    "launches_of": {
        "counts all but one": "len(tables) - 1",
        "counts the tables": "len(tables)",
        "ignores the dtype": (", table.dtype", ""),
        "ignores the dim": ("table.embedding_dim, ", ""),
        "splits by pooling": ("table.dtype", "table.dtype, table.pooling"),
        "multiplies": "len({t.embedding_dim for t in tables}) * len({t.dtype for t in tables})",
    },
    "rows_needed": {
        "approximates": "int(n / chance)",
        "rounds down": ("np.ceil", "np.floor"),
        "does not round": ("int(np.ceil(", "(("),
        "counts the id itself": ("(n - 1)", "n"),
    },
    "admit": {
        "evicts the first to come": ("owners.pop(id_)", "owners[id_]"),
        "evicts the newest": ("iter(owners)", "reversed(owners)"),
        "keeps the old owner": ("owners.pop(next(iter(owners)))", "owners[next(iter(owners))]"),
        "ignores the size": ("size - 1", "5"),
    },
    "admit_films": {
        "resets nothing": "id_map.admit(ids)[0]",
        "resets every row": ('"film", new_rows', '"film", rows'),
        "keeps the state": ('bags.reset_rows("film", new_rows)', 'bags.weights("film")[new_rows] = 0'),
    },
    "my_softmax": {
        "calls the library": "segment_softmax(scores, offsets)",
        "loops": "np.concatenate([softmax(bag) for bag in np.split(scores, offsets[1:-1]) if len(bag)])",
        "has one maximum": ("largest[bag_of]", "scores.max()"),
        "starts its maximum at 0": ("-np.inf", "0.0"),
        "subtracts the mean": (
            "largest[bag_of]",
            "(np.bincount(bag_of, scores)[bag_of] / np.bincount(bag_of)[bag_of])",
        ),
    },
    "multi_head": {
        "has one head": "forward(keys, offsets, query, keys.shape[1] ** -0.5)[2]",
        "scales by the dim": ("width**-0.5", "(heads * width) ** -0.5"),
        "swaps the axes": ("heads, width)", "width, heads)"),
        "loops": ("    width = ", "    for _ in range(heads):\n        width = "),
    },
    "ages": {
        "counts from the start": "np.arange(offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets))",
        "counts from 1": (" - 1 - ", " - "),
        "ignores the bags": "np.arange(offsets[-1])[::-1]",
    },
}
