"""The gradient of `x[ids]` for so many ids that the CPU adds their terms in a hash table."""

import numpy as np
import pytest
import torch

import numbasoftmax.torch as nst


@pytest.mark.parametrize(
    ("count", "dtype"),
    [(129, torch.float32), pytest.param(1024, torch.float64, marks=pytest.mark.thorough)],
)
def test_repeated_ids_add_their_gradients(count, dtype):
    random = np.random.default_rng(0)
    x = torch.tensor(random.normal(size=(5, 9000)), dtype=dtype, requires_grad=True)
    for _ in range(2):  # the second call finds the first one's tables
        ids = torch.tensor(random.integers(0, count, (5, count)) * 8)
        dy = torch.tensor(random.normal(size=ids.shape), dtype=dtype)
        ours, theirs = nst.log_probs(x, ids), x.log_softmax(-1).gather(-1, ids)
        torch.testing.assert_close(*(torch.autograd.grad(y, x, dy) for y in (ours, theirs)))
