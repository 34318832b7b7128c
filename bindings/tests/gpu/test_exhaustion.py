"""The machine itself runs out, with no limit set."""

import pytest
import stratapool
from isolation import isolated


@pytest.mark.alone
@isolated()
def test_a_full_gpu_raises_and_recovers():
    stratapool.torch.install()
    import torch

    tensors = []
    with pytest.raises(torch.OutOfMemoryError, match="the machine has no more"):
        while True:
            tensors.append(torch.ones(1 << 30, dtype=torch.uint8, device="cuda"))
    # No hole is large enough for the next request, so pages must move.
    del tensors[::2]
    large = torch.full((4 << 30,), 2, dtype=torch.uint8, device="cuda")
    assert large[::4096].min().item() == 2
    assert {tensor[::4096].max().item() for tensor in tensors} == {1}
