"""Starts an engine of any size, on a simulated card whose tensors have no values."""

from contextlib import contextmanager

import pytest
import torch

from tests.simulated_cuda.runtime import simulated_cuda
from typica.engine import kernel_choice, startup
from typica.kernels import check
from typica.kernels.comparison import Comparison
from typica.text.tokenizer import byte_tokenizer


@contextmanager
def started_without_values(config):
    """Yields the engine, its device, and the kernels that the check had compiled."""
    checked = set()

    def check_and_note(*arguments):
        failures = check.check_kernels(*arguments)
        checked.update(device.compiled)
        return failures

    with (
        simulated_cuda(values=False) as device,
        torch.inference_mode(),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(kernel_choice, "check_kernels", check_and_note)
        # With no values there is nothing to compare, but each kernel must still be
        # launched.
        patch.setattr(
            Comparison, "_compare", lambda self, run, *_, **__: run(self._tuned)
        )
        patch.setattr(torch, "allclose", lambda *_, **__: True)
        engine = startup.start_engine(config, byte_tokenizer())
        device.is_serving = True
        yield engine, device, checked
