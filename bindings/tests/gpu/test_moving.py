"""Partitions that sleep, and growable blocks, under PyTorch and CuPy."""

import pytest
import stratapool
from isolation import MIB, isolated


@isolated(STRATAPOOL_DEVICE_LIMIT="700MiB")
def test_two_models_that_do_not_fit_together_take_turns():
    stratapool.torch.install()
    import torch

    batch, models = torch.randn(8, 4096), []
    for name in ("draft", "judge"):
        model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(6)))
        expected = model(batch).detach()
        with stratapool.Partition(name) as partition:
            model.cuda()
        assert partition.usage().live_bytes > 384 * MIB
        partition.sleep()
        models.append((partition, model, expected))
    for partition, model, expected in models * 2:
        partition.wake()
        with torch.no_grad():
            assert torch.allclose(model(batch.cuda()).cpu(), expected, atol=1e-4)
        partition.sleep()
    models[0][0].wake()
    with pytest.raises(stratapool.Error, match="out of memory"):
        models[1][0].wake()


@isolated()
def test_both_frameworks_see_a_block_grow():
    import cupy
    import torch

    block = stratapool.Growable(1 << 30)
    block.resize(8)
    early = torch.as_tensor(block, device="cuda").view(torch.float32).fill_(1.5)
    block.resize(64 * MIB)
    early += 1
    assert cupy.asarray(block).view("float32").sum().item() == 5
