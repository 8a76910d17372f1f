"""The collections behind the version 1 files in data/, and ways to compare and damage checkpoints."""

import json
from dataclasses import dataclass

import numpy as np
from support import on
from table_support import keyed, normal, output_width, random_ids, random_table

from optim import PER_ROW, SGD, Adam, Optimizer
from optim.rowmath import mean, sqrt
from tbe import EmbeddingBagCollection


@dataclass
class MyAdagrad(Optimizer):
    lr: float = 0.01
    eps: float = 1e-8
    state = {"sum": PER_ROW}

    def rule(self, t, w, g, s):
        s = s + mean(g * g)
        return w - self.lr * g / (sqrt(s) + self.eps), s


def mixed_bags(device="cpu", cls=EmbeddingBagCollection):
    """Every dtype, a shared optimizer, a user's, one without state, and a frozen table."""
    tables = [
        random_table("half", 5, 3, dtype="float16", features=["a", "b"], pooling="mean", padding_idx=0),
        random_table("brain", 7, 3, dtype="bfloat16"),
        random_table("mine", 5, 8, optimizer=MyAdagrad(lr=0.25)),
        random_table("plain", 3, 1, optimizer=SGD(lr=0.5)),
        random_table("frozen", 3, 3, trainable=False),
    ]
    return cls(tables, optimizer=Adam(lr=0.125, betas=(0.8, 0.9)), seed=7, device=device)


def train(bags, steps):
    """One update for each of `steps`, whose data depend on its number alone."""
    for step in steps:
        rng = np.random.default_rng(step)
        batch = keyed(bags.device, random_ids(rng, bags.tables, 3))
        bags.update(batch, on(bags.device, normal(rng, 3, output_width(bags.tables))))
    return bags


def split_file(path):
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def rewrite(path, change):
    """Apply `change(header, description)` to a checkpoint, and drop its digest, as older files have none."""
    header, data = split_file(path)
    header["__metadata__"].pop("digest", None)
    description = json.loads(header["__metadata__"]["collection"])
    change(header, description)
    header["__metadata__"]["collection"] = json.dumps(description)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def damage(path, tensor, place=0):
    """Flip a bit in one byte of a tensor, in the file as it lies."""
    header, data = split_file(path)
    position = path.stat().st_size - len(data) + range(*header[tensor]["data_offsets"])[place]
    with open(path, "r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 1]))
