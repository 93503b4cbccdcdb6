"""Writes random checkpoints in each quantization scheme, with their true weights.

A writer takes a matrix's size, and returns the module's tensors and the float32 matrix
that they stand for. Its `settings` are the config's `quantization_config`.
"""

import json
import math
from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from tests.models import random_model, tiny_config
from typica.text.tokenizer import byte_tokenizer

WHOLE = 10**6  # a block's side that covers any matrix


def pack_rows(codes, bits):
    """Each row becomes one stream of bits, lowest first, cut into int32 words."""
    stream = (codes.numpy()[..., None] >> np.arange(bits)) & 1
    stream = stream.reshape(len(codes), -1)
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[1] % 32)])
    packed = np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little"))
    return torch.from_numpy(packed.view(np.int32))


def random_scales(outputs, inputs, block, largest_level, dtype):
    grid = (math.ceil(outputs / block[0]), math.ceil(inputs / block[1]))
    return ((torch.rand(grid) + 1) / 5 / largest_level).to(dtype)


def for_each_weight(grid, outputs, block, groups):
    return grid.float()[torch.arange(outputs) // block[0]][:, groups]


class Integers:
    """Random unsigned codes, with a scale and a zero point for each block."""

    def __init__(self, size, bits, block, symmetric, act_order, dtype):
        outputs, inputs = size
        middle = 2 ** (bits - 1)
        self.codes = torch.randint(2**bits, size)
        self.scales = random_scales(*size, block, middle, dtype)
        self.zeros = torch.full(self.scales.shape, middle)
        if not symmetric:
            self.zeros = torch.randint(2**bits, self.scales.shape)
        order = torch.randperm(inputs) if act_order else torch.arange(inputs)
        self.groups = (order // block[1]).int()
        zeros = for_each_weight(self.zeros, outputs, block, self.groups)
        scales = for_each_weight(self.scales, outputs, block, self.groups)
        self.weight = (self.codes - zeros) * scales


@dataclass
class GPTQ:
    bits: int = 4
    group_size: int = 32
    sym: bool = True
    desc_act: bool = False
    checkpoint_format: str = "gptq"

    @property
    def settings(self):
        return {"quant_method": "gptq", **vars(self)}

    def draw(self, size):
        block = (1, WHOLE if self.group_size == -1 else self.group_size)
        return Integers(size, self.bits, block, self.sym, self.desc_act, torch.half)

    def tensors(self, drawn):
        zeros = pack_rows(drawn.zeros.T, self.bits)
        if self.checkpoint_format == "gptq" and self.bits == 3:
            zeros = pack_rows(drawn.zeros.T - 1, self.bits)
        elif self.checkpoint_format == "gptq":  # a zero point of 0 borrows
            zeros -= pack_rows(torch.ones_like(drawn.zeros.T), self.bits)
        return {
            "qweight": pack_rows(drawn.codes, self.bits).T,
            "qzeros": zeros,
            "scales": drawn.scales.T,
            "g_idx": drawn.groups,
        }

    def __call__(self, size):
        drawn = self.draw(size)
        return self.tensors(drawn), drawn.weight


@dataclass
class AWQ:
    group_size: int = 32

    @property
    def settings(self):
        return {"quant_method": "awq", "version": "GEMM", "bits": 4, **vars(self)}

    def tensors(self, drawn):
        def pack(values):
            evens_first = values.T.unflatten(1, (-1, 4, 2)).transpose(2, 3)
            return pack_rows(evens_first.flatten(1), 4)

        return {
            "qweight": pack(drawn.codes),
            "qzeros": pack(drawn.zeros),
            "scales": drawn.scales.T,
        }

    def __call__(self, size):
        drawn = Integers(size, 4, (1, self.group_size), False, False, torch.half)
        return self.tensors(drawn), drawn.weight


@dataclass
class FP8:
    settings: dict
    block: tuple = (WHOLE, WHOLE)
    name: str = "weight_scale"
    shape: object = tuple  # turns the grid's shape into the stored one
    dtype: torch.dtype = torch.float32

    def __call__(self, size):
        outputs, inputs = size
        codes = (torch.randn(size) * 150).clamp(-448, 448).to(torch.float8_e4m3fn)
        scales = random_scales(*size, self.block, 256, self.dtype)
        groups = torch.arange(inputs) // self.block[1]
        weight = codes.float() * for_each_weight(scales, outputs, self.block, groups)
        stored_scales = scales.reshape(self.shape(scales.shape))
        return {"weight": codes, self.name: stored_scales}, weight


def compressed(format, *groups):
    """The settings of compressed-tensors, from each group's `weights`."""
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {
            f"group_{index}": {"targets": ["Linear"], "weights": weights}
            for index, weights in enumerate(groups)
        },
        "sparsity_config": {},
        "transform_config": {},
    }


@dataclass
class CompressedIntegers:
    format: str = "pack-quantized"
    num_bits: int = 4
    strategy: str = "group"
    group_size: int | None = None
    symmetric: bool = True
    actorder: str | None = None
    packs_zeros: bool = True

    @property
    def weights(self):
        fields = ["num_bits", "strategy", "group_size", "symmetric", "actorder"]
        return {"type": "int"} | {field: getattr(self, field) for field in fields}

    @property
    def settings(self):
        return compressed(self.format, self.weights)

    def draw(self, size):
        block = (WHOLE if self.strategy == "tensor" else 1, self.group_size or WHOLE)
        has_order = self.actorder == "group"
        return Integers(
            size, self.num_bits, block, self.symmetric, has_order, torch.bfloat16
        )

    def tensors(self, drawn):
        middle = 2 ** (self.num_bits - 1)
        tensors = {"weight_scale": drawn.scales}
        zeros = (drawn.zeros - middle).to(torch.int8)
        if self.format == "pack-quantized":
            tensors["weight_packed"] = pack_rows(drawn.codes, self.num_bits)
            tensors["weight_shape"] = torch.tensor(drawn.codes.shape)
            if self.packs_zeros:
                zeros = pack_rows(drawn.zeros.T, self.num_bits).T
        else:
            tensors["weight"] = (drawn.codes - middle).to(torch.int8)
        if not self.symmetric:
            tensors["weight_zero_point"] = zeros
        if self.actorder == "group":
            tensors["weight_g_idx"] = drawn.groups
        return tensors

    def __call__(self, size):
        drawn = self.draw(size)
        return self.tensors(drawn), drawn.weight


def save_quantized(folder, writer, family="llama", others=None, **changes):
    """Saves a tiny model, and returns it with the weights that the file stands for.

    `others` gives some modules another writer, or None to leave them dense. The head
    and the embeddings are dense unless it names them.
    """
    config = tiny_config(family, **{"intermediate_size": 160} | changes)
    model = random_model(config)
    stored = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    if config.tie_word_embeddings:
        del stored["lm_head.weight"]
    for path, module in model.named_modules():
        is_in_layer = isinstance(module, torch.nn.Linear | Conv1D) and path != "lm_head"
        write = (others or {}).get(path.split(".")[-1], writer if is_in_layer else None)
        if write is None:
            continue
        is_transposed = isinstance(module, Conv1D)
        size = module.weight.T.shape if is_transposed else module.weight.shape
        tensors, weight = write(tuple(size))
        if path == "lm_head":  # it no longer shares the embeddings' tensor
            module.weight = torch.nn.Parameter(weight, requires_grad=False)
        module.weight.copy_(weight.T if is_transposed else weight)
        stored.pop(f"{path}.weight", None)
        stored |= {f"{path}.{name}": tensors[name].contiguous() for name in tensors}
    save_file(stored, folder / "model.safetensors")
    fields = json.loads(config.to_json_string())
    fields["quantization_config"] = writer.settings
    (folder / "config.json").write_text(json.dumps(fields))
    byte_tokenizer().save_pretrained(folder)
    return model
