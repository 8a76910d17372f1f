"""Several training steps beside FBGEMM, wherever its CPU build computes the same thing."""

import numpy as np
import pytest
from optimizer_cases import CowClip
from support import host, on
from table_support import assert_close, keyed, normal, output_width, random_ids, random_table, random_weights

from optim import SGD, Adagrad, RowwiseAdagrad
from tbe import EmbeddingBagCollection

torch = pytest.importorskip("torch")
fbgemm = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")

ROWWISE = {"optimizer": fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD, "eps": 0.01}
DECAY = {"lr": 0.1, "eps": 0.01, "weight_decay": 0.2}
PAIRS = {
    "sgd": (SGD(lr=0.1), {"optimizer": fbgemm.OptimType.EXACT_SGD}),
    "adagrad": (Adagrad(lr=0.1, eps=0.01), {"optimizer": fbgemm.OptimType.EXACT_ADAGRAD, "eps": 0.01}),
    "rowwise": (RowwiseAdagrad(lr=0.1, eps=0.01), ROWWISE),
    "rowwise-l2": (
        RowwiseAdagrad(**DECAY),
        {**ROWWISE, "weight_decay": 0.2, "weight_decay_mode": fbgemm.WeightDecayMode.L2},
    ),
    "rowwise-decoupled": (
        RowwiseAdagrad(**DECAY, weight_decay_mode="decoupled"),
        {**ROWWISE, "weight_decay": 0.2, "weight_decay_mode": fbgemm.WeightDecayMode.DECOUPLE},
    ),
    "cowclip": (
        CowClip(**DECAY, half_life=4, coefficient=0.5, lower_bound=1.0),
        {
            **ROWWISE,
            "weight_decay": 0.2,
            "weight_decay_mode": fbgemm.WeightDecayMode.COWCLIP,
            "cowclip_regularization": fbgemm.CowClipDefinition(
                counter_weight_decay_mode=fbgemm.CounterWeightDecayMode.L2,
                counter_halflife=4,
                weight_norm_coefficient=0.5,
                lower_bound=1.0,
            ),
        },
    ),
}


def train_side_by_side(device, pair, pooling="sum", weighted=False, max_gradient=None):
    optimizer, options = PAIRS[pair]
    # FBGEMM's CPU build drops weight decay unless a table has several features.
    tables = [
        random_table("s", 12, 20, features=["a", "b"], pooling=pooling),
        random_table("t", 5, 8, features=["c", "d"], pooling=pooling),
    ]
    bags = EmbeddingBagCollection(tables, optimizer=optimizer, device=device)
    peer = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [
            (t.num_embeddings, t.embedding_dim, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)
            for t in tables
        ],
        feature_table_map=[0, 0, 1, 1],
        pooling_mode=fbgemm.PoolingMode[pooling.upper()],
        learning_rate=0.1,
        gradient_clipping=max_gradient is not None,
        max_gradient=max_gradient or 1.0,
        **options,
    )
    for table, weight in zip(tables, peer.split_embedding_weights()):
        weight.copy_(torch.tensor(host(bags.weights(table.name))))

    rng = np.random.default_rng(0)
    for _ in range(5):
        ids, grad = random_ids(rng, tables, 3), normal(rng, 3, output_width(tables))
        batch = keyed(device, ids, random_weights(rng, ids) if weighted else None)
        scales = torch.tensor(host(batch.weights()), requires_grad=True) if weighted else None
        out = peer(torch.tensor(host(batch.values())), torch.tensor(host(batch.offsets())), scales)
        assert_close(bags(batch).values(), out.detach().numpy())
        out.backward(torch.tensor(grad))
        if weighted:
            assert_close(bags.sample_weight_gradients(batch, on(device, grad)), scales.grad.numpy())
        bags.update(batch, on(device, grad), max_gradient=max_gradient)
        for table, weight, state in zip(
            tables, peer.split_embedding_weights(), peer.split_optimizer_states()
        ):
            assert_close(bags.weights(table.name), weight.numpy())
            for ours, theirs in zip(bags.state(table.name).values(), state, strict=True):
                assert_close(ours, theirs.numpy())


@pytest.mark.parametrize("pair", PAIRS)
def test_optimizers(device, pair):
    train_side_by_side(device, pair)


@pytest.mark.parametrize("options", [{"pooling": "mean"}, {"weighted": True}, {"max_gradient": 0.5}], ids=str)
def test_pooling_weights_and_clipping(device, options):
    train_side_by_side(device, "rowwise", **options)
