"""What is particular to the CPU kernels."""

import pytest
import torch

from tests.conftest import make_kernels
from typica.kernels.cpu.buffers import Pool
from typica.kernels.cpu.formats import Format
from typica.kernels.operands import Linear, Norm
from typica.kernels.weight import DenseWeight


def weights_read_back(weight):
    kernels = make_kernels("cpu", torch.bfloat16)
    packed = kernels.pack(Linear([DenseWeight(weight)]))
    identity = torch.eye(weight.shape[1], dtype=torch.bfloat16)
    return packed.packed_parts[0].panels, kernels.linear(identity, packed).T


def test_the_compact_form_takes_three_quarters_and_loses_nothing():
    torch.manual_seed(0)
    weight = (torch.randn(96, 512) * torch.logspace(-20, 20, 96)[:, None]).bfloat16()
    weight[5] = 0
    weight[7, 3] = 0
    weight[9, :20] = weight[9, :20] / 2**14
    packed, restored = weights_read_back(weight)
    assert (
        packed.format == Format.COMPACT and packed.bits.nbytes == 0.75 * weight.nbytes
    )
    assert len(packed.remainders.amounts) > 10
    # A remainder is summed in float32, so it is right to 2**-39 of the output's largest
    # weight.
    assert (
        (restored - weight).abs() <= weight.abs().amax(1, keepdim=True).float() * 2**-39
    ).all()


def test_a_pruned_matrix_stays_plain():
    weight = (torch.randn(32, 64) * (torch.arange(64) % 2)).bfloat16()
    packed, restored = weights_read_back(weight)
    assert packed.format == Format.PLAIN and torch.equal(restored, weight.float())


@pytest.mark.parametrize(
    "operation", [torch.neg, torch.Tensor.zero_, torch.Tensor.tolist, lambda x: x * 2]
)
def test_a_capture_refuses_what_its_replay_would_leave_out(operation):
    kernels = make_kernels("cpu")
    x = torch.ones(2, 16)
    norm = Norm(torch.ones(16), 1e-6)
    with pytest.raises(RuntimeError, match="may call only primitives"):
        kernels.capture(lambda: operation(kernels.norm(x, norm)))
    torch.testing.assert_close(kernels.norm(x * 2, norm), x)


@pytest.mark.parametrize("keep_view", [False, True])
def test_the_pool_lends_a_buffer_again_only_when_nothing_refers_to_it(keep_view):
    pool = Pool()
    view = pool.empty(4, 100, torch.float32)[:2]
    address = view.data_ptr()
    view = view if keep_view else None
    assert (pool.empty(4, 100, torch.float32).data_ptr() == address) != keep_view
