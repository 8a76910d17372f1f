"""A batch remembers which keys hold encoded rows, whatever is made of it."""

import copy
import pickle

import pyarrow as pa
import pytest

from jagged import KeyedJaggedTensor
from jagged._containers.keyed_jagged_tensor import as_batch

COLUMNS = {"a": [[1, 2], [], [3]], "b": [[4], [5], [6]]}


class Doubler:
    """An encoder whose clock moves with each call."""

    def __init__(self, clock=3):
        self.clock = clock

    def _mark(self):
        return 7, self.clock, 9, "doubler"

    def __call__(self, ids):
        self.clock += 1
        return 2 * ids


def encoded(clock=3):
    return KeyedJaggedTensor.from_frame(COLUMNS, encoders={"a": Doubler(clock)})


def test_readers_take_the_mark_before_the_lookup():
    assert encoded()._marks == {"a": ((7, 3, 9, "doubler"),)}
    assert KeyedJaggedTensor.from_arrow(pa.table(COLUMNS), encoders={"b": Doubler()})._marks == {
        "b": ((7, 3, 9, "doubler"),)
    }
    assert KeyedJaggedTensor.from_pairs([1, 0, 1], COLUMNS, encoders={"b": abs})._marks == {"b": ()}
    assert KeyedJaggedTensor.from_frame({"a": [[], []]}, encoders={"a": abs})._marks == {"a": ()}
    assert KeyedJaggedTensor.from_frame(COLUMNS)._marks == {}


DERIVED = {
    "slice": lambda batch: batch[1:],
    "batches": lambda batch: next(batch.batches(2))[1],
    "permute": lambda batch: batch.permute([1, 0]),
    "split": lambda batch: KeyedJaggedTensor.concat(batch.split([1, 1])),
    "concat_batches": lambda batch: KeyedJaggedTensor.concat_batches([encoded(9).to(batch.device()), batch]),
    "keep_last": lambda batch: batch.keep_last(1),
    "drop_first": lambda batch: batch.drop_first(1),
    "with_weights": lambda batch: batch.with_weights({"b": [1, 2, 3]}),
    "from_jt_dict": lambda batch: KeyedJaggedTensor.from_jt_dict(batch.to_dict()),
    "from_frame": lambda batch: KeyedJaggedTensor.from_frame(batch.to("cpu").to_dict()),
    "from_padded": lambda batch: KeyedJaggedTensor.from_padded(batch.to("cpu").to_dict(), -1),
    "dict": lambda batch: as_batch({"a": batch["a"][1:].keep_last(1), "b": batch["b"][1:]}),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda batch: pickle.loads(pickle.dumps(batch)),
    "pickled key": lambda batch: as_batch({"a": pickle.loads(pickle.dumps(batch["a"].to("cpu")))}),
}


@pytest.mark.parametrize("name", DERIVED)
def test_marks_survive(name, device):
    clocks = (3, 9) if name == "concat_batches" else (3,)
    expected = tuple((7, clock, 9, "doubler") for clock in clocks)
    assert DERIVED[name](encoded().to(device))._marks == {"a": expected}


def test_a_key_that_is_partly_raw_has_no_mark():
    raw = KeyedJaggedTensor.from_frame(COLUMNS)
    assert KeyedJaggedTensor.concat_batches([encoded(), raw])._marks == {}
    assert KeyedJaggedTensor.concat([encoded(), raw])._marks == {}
    assert encoded().permute([1])._marks == {}


def test_rows_are_not_encoded_again():
    with pytest.raises(ValueError, match=r"'a'.*encode"):
        KeyedJaggedTensor.from_frame(encoded().to_dict(), encoders={"a": abs})
