"""The least time that a workload can take on this machine, from its memory bandwidth
and arithmetic.
"""

import time
from dataclasses import dataclass

import numpy as np
import torch


def wait_for_device():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def best_seconds(work, repeats=10):
    """The quickest of several runs, the device's queue included."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        wait_for_device()
        times.append(time.perf_counter() - began)
    return min(times)


@dataclass
class Machine:
    bytes_per_second: float
    flops: float

    @classmethod
    def measure(cls, device="cpu", *, int8=False):
        """`flops` is the rate of a large product in bfloat16, or in int8."""
        # NumPy asks for large pages.
        data = torch.from_numpy(np.ones(2**28, np.float32)).to(device)
        size = 2048 if device == "cpu" else 8192
        matrix = torch.randn(size, size, device=device).mul(20)
        matrix = matrix.to(torch.int8 if int8 else torch.bfloat16)
        multiply = torch._int_mm if int8 else torch.mm
        product_seconds = best_seconds(lambda: multiply(matrix, matrix.T), 30)
        return cls(data.nbytes / best_seconds(data.sum), 2 * size**3 / product_seconds)

    def at_best(self, other):
        return Machine(
            max(self.bytes_per_second, other.bytes_per_second),
            max(self.flops, other.flops),
        )

    def __str__(self):
        bandwidth = self.bytes_per_second / 1e9
        return f"{bandwidth:.0f} GB/s and {self.flops / 1e9:.0f} GFLOP/s at best"

    def floor(self, config, streams, prompt, new_tokens, sizes=(2, 2)):
        """In seconds, for a Llama-shaped model.

        Each pass is bound by its reading or by its arithmetic.
        """
        prefill = (
            2 * layer_weights(config) * prompt
            + attention_flops(config, prompt / 2) * prompt
        )
        steps = (
            self.step(config, streams, prompt + step, sizes)
            for step in range(1, new_tokens)
        )
        return streams * prefill / self.flops + sum(steps)

    def step(self, config, streams, context, sizes=(2, 2)):
        """`sizes` are the bytes of a weight in the layers and in the output layer."""
        counts = (layer_weights(config), config.hidden_size * config.vocab_size)
        cache = (
            4
            * config.num_hidden_layers
            * config.num_key_value_heads
            * config.head_dim
            * context
        )
        reading = (np.dot(counts, sizes) + streams * cache) / self.bytes_per_second
        return max(
            reading,
            streams * (2 * sum(counts) + attention_flops(config, context)) / self.flops,
        )


def layer_weights(config):
    heads = config.num_attention_heads + config.num_key_value_heads
    return (
        config.num_hidden_layers
        * config.hidden_size
        * (2 * heads * config.head_dim + 3 * config.intermediate_size)
    )


def attention_flops(config, context):
    return (
        4
        * config.num_hidden_layers
        * config.num_attention_heads
        * config.head_dim
        * context
    )
