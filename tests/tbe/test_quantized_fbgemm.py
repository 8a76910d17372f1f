"""Quantized rows and checkpoints, exchanged with FBGEMM and PyTorch."""

import numpy as np
import pytest
from checkpoint_support import mixed_bags, train
from table_support import assert_close, flat, keyed, random_ids, random_table, random_weights

import tbe
from tbe import EmbeddingBagCollection, QuantizedEmbeddingBagCollection

torch = pytest.importorskip("torch")
pytest.importorskip("fbgemm_gpu")

TABLE = random_table("f", 300, 24)


def their_rows(bits):
    values = torch.from_numpy(TABLE.init)
    if bits == 8:
        return torch.ops.fbgemm.FloatToFused8BitRowwiseQuantized(values)
    return torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(values, bits)


def their_values(rows, bits):
    if bits == 8:
        return torch.ops.fbgemm.Fused8BitRowwiseQuantizedToFloat(rows).numpy()
    return torch.ops.fbgemm.FusedNBitRowwiseQuantizedSBHalfToFloat(rows, bits).numpy()


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_ordinary_rows_get_fbgemms_bytes(bits):
    theirs = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(torch.from_numpy(TABLE.init), bits)
    ours = tbe.quantize(EmbeddingBagCollection([TABLE]), bits).export("f")
    np.testing.assert_array_equal(ours, np.roll(theirs.numpy(), 4, axis=1))


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_fused_rows_go_both_ways(device, bits):
    rows = their_rows(bits)
    imported = QuantizedEmbeddingBagCollection([TABLE], {"f": rows}, bits, layout="fused", device=device)
    out = imported(keyed(device, {"f": [[0], [7], [299]]})).values()
    assert_close(out, their_values(rows, bits)[[0, 7, 299]], 1e-6)
    np.testing.assert_array_equal(imported.export("f", "fused"), rows.numpy())

    ours = tbe.quantize(EmbeddingBagCollection([TABLE], device=device), bits)
    assert_close(ours.dequantize("f"), their_values(torch.from_numpy(ours.export("f", "fused")), bits), 1e-6)


@pytest.mark.parametrize("pooling", ["sum", "mean"])
@pytest.mark.parametrize("bits", [8, 4, 2])
def test_intnbit_rows_go_both_ways(device, bits, pooling):
    from fbgemm_gpu.split_embedding_configs import SparseType
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
    from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
        IntNBitTableBatchedEmbeddingBagsCodegen,
    )

    table, rng = random_table("f", 300, 24, pooling=pooling), np.random.default_rng(bits)
    theirs = IntNBitTableBatchedEmbeddingBagsCodegen(
        [("f", 300, 24, SparseType[f"INT{bits}"], EmbeddingLocation.HOST)],
        pooling_mode=PoolingMode[pooling.upper()],
        output_dtype=SparseType.FP32,
        device="cpu",
    )
    theirs.initialize_weights()
    ((rows, _),) = theirs.split_embedding_weights(split_scale_shifts=False)
    rows.copy_(torch.from_numpy(tbe.quantize(EmbeddingBagCollection([table]), bits).export("f")))
    ours = QuantizedEmbeddingBagCollection([table], {"f": rows}, bits, device=device)

    ids = random_ids(rng, [table], 6)
    weights, offsets = random_weights(rng, ids), np.cumsum([0, *map(len, ids["f"])])
    expected = theirs(torch.tensor(flat(ids)).int(), torch.tensor(offsets).int(), torch.tensor(flat(weights)))
    assert expected.abs().max() > 0.5
    assert_close(ours(keyed(device, ids, weights)).values(), expected.numpy())


def test_pytorch_reads_a_checkpoint(tmp_path):
    from safetensors.torch import load_file

    bags = train(mixed_bags(), [0])
    bags.save(tmp_path / "model.safetensors")
    tensors = load_file(tmp_path / "model.safetensors")
    for table in bags.tables:
        theirs = tensors[f"{table.name}.weight"]
        assert theirs.dtype == getattr(torch, table.dtype)
        np.testing.assert_array_equal(theirs.float().numpy(), bags.weights(table).astype("f4"))
