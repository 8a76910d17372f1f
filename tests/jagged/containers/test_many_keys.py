"""Work that grows no faster than the keys, text of bounded size, and limits that come before allocations."""

import numpy as np
import pytest
from work_support import Key, work_of

from jagged import JaggedTensor, KeyedJaggedTensor, KeyedTensor


def work(call, count):
    keys = [Key(f"key {k}") for k in range(count)]
    batch = KeyedJaggedTensor(keys, np.arange(2 * count) % 5, lengths=np.ones(2 * count, int))
    return work_of(lambda: call(batch, keys))


def shared(batch, keys):
    inverse = keys[::-1], np.zeros((len(keys), 3), int)
    return KeyedJaggedTensor(keys, batch.values(), lengths=batch.lengths(), inverse_indices=inverse)


def pooled(keys):
    return KeyedTensor(keys, [2] * len(keys), np.zeros((2, 2 * len(keys))))


CALLS = {
    "each key": lambda b, keys: [(b[key], key in b, b.stride(), b.variable_stride_per_key()) for key in keys],
    "dicts": lambda b, keys: b.from_jt_dict(b.to_dict()),
    "lists": lambda b, keys: b.from_lists(b.to_lists(), b.to_lists()),
    "split and concat": lambda b, keys: b.concat(b.split([1] * len(keys))),
    "permute": lambda b, keys: b.permute(list(range(len(keys)))[::-1]),
    "samples": lambda b, keys: b.concat_batches([part for _, part in b.batches(1)]),
    "keep_last": lambda b, keys: b.keep_last({key: k % 2 for k, key in enumerate(keys)}),
    "with_weights": lambda b, keys: b.with_weights({key: [1.0, 2.0] for key in keys}),
    "inverse indices": lambda b, keys: b.concat(shared(b, keys).split([1] * len(keys))).expand(),
    "to_scipy": lambda b, keys: b.to_scipy(5),
    "to_arrow": lambda b, keys: b.to_arrow(),
    "each block": lambda b, keys: [(p[key], key in p) for p in [pooled(keys)] for key in keys],
    "regroup": lambda b, keys: KeyedTensor.regroup([pooled(keys)], [[key] for key in keys]),
}


@pytest.mark.parametrize("name", CALLS)
def test_work_is_linear_in_the_keys(name):
    pytest.importorskip({"to_scipy": "scipy", "to_arrow": "pyarrow"}.get(name, "numpy"))
    CALLS[name](KeyedJaggedTensor(["a"], [1, 2], lengths=[1, 1]), ["a"])  # imports and compiles
    few, many = work(CALLS[name], 100), work(CALLS[name], 1000)
    assert (many <= 14 * few + 100).all(), (few, many)


def test_text_is_bounded_and_shows_control_characters():
    keys = [f"\x1b[2J\n\u202e{k}" + "x" * 10_000 for k in range(300)]
    rows, lengths = np.full((300 * 20 * 20, 10), 2**62), np.full(300 * 20, 20)
    batches = [KeyedJaggedTensor(keys, values, values, lengths) for values in (rows, rows[:, 0])]
    for tensor in (*batches, pooled(keys), JaggedTensor(rows, lengths=lengths)):
        for text in (repr(tensor), tensor._repr_html_()):
            assert len(text) < 200_000 and "x" * 100 not in text and not {"\x1b", "\u202e"} & set(text)
            assert isinstance(tensor, JaggedTensor) or "\\x1b[2J\\n\\u202e" in text
    with pytest.raises(KeyError, match="no key 'z'") as caught:
        batches[0]["z"]
    assert len(str(caught.value)) < 3000


def test_expansion_past_the_limit_is_refused_before_it_is_allocated():
    batch = KeyedJaggedTensor(["a"], np.zeros(2**24, np.int8), lengths=[2**24], inverse_indices=[[0] * 2**16])
    for device in ("cpu", "cuda"):
        with pytest.raises(ValueError, match=f"{2**40} values; the limit is {2**31 - 1}"):
            batch.to(device).expand()
