"""The CPU speed-ups."""

import ctypes
import platform

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from avdialog.runtime import execution


def test_fast_dropout_drops_the_right_share_and_can_be_replayed():
    x = torch.ones(1000, 1001, requires_grad=True)
    torch.manual_seed(0)
    with execution.fast_kernels():
        first, second = F.dropout(x, 0.1), F.dropout(x, 0.1)
        torch.manual_seed(0)
        assert torch.equal(F.dropout(x, 0.1), first) and F.dropout(x, 0.1, training=False) is x
    assert (first == 0).float().mean() == pytest.approx(0.1, abs=0.002) and first.mean().item() == pytest.approx(
        1, abs=0.002
    )
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.01, abs=0.001)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_freed_memory_is_reused_until_the_outermost_use_ends():
    def is_mapped_apart(size):
        block = np.empty(size, np.uint8)  # never touched, so it costs nothing
        return bool(ctypes.c_size_t.from_address(block.ctypes.data - 8).value & 2)  # a flag in glibc's header

    with execution.reusing_freed_memory():
        with execution.reusing_freed_memory():  # as a validation does during training
            pass
        assert not is_mapped_apart(1 << 28)
    assert is_mapped_apart(1 << 31)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_fast_products_equal_torchs(monkeypatch):
    monkeypatch.setattr(execution, "prefers_onednn", lambda: True)
    x, weight, bias = (
        torch.nn.Parameter(torch.randn(shape) / 9) for shape in [(2, 7, 256), (2, 256, 256), (2, 1, 256)]
    )

    def results():
        result = F.linear(F.linear(x, weight[1]).sin(), weight[0], bias[0, 0])
        return result, torch.autograd.grad(result.sin().sum(), [x, weight, bias])

    with execution.fast_kernels():
        fast = results()
    assert_close(fast, results(), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("speedups", [True, False])
def test_only_the_speedups_change_how_dropout_draws(speedups):
    torch.manual_seed(0)
    plain = F.dropout(torch.ones(99))
    torch.manual_seed(0)
    with execution.computing(torch.device("cpu"), "float32", speedups):
        assert torch.equal(F.dropout(torch.ones(99)), plain) != speedups
