"""Each file that cannot be served ends in one line that names the cause."""

import random
import struct
import tracemalloc

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.conftest import make_kernels
from tests.engine.driving import load
from tests.gguf_files.writing import Contents, contents_of
from tests.models import random_model, tiny_config
from typica.errors import TypicaError
from typica.gguf_files.header import parse_header
from typica.gguf_files.model_file import GgufFile
from typica.text.tokenizer import load_tokenizer


@pytest.fixture
def contents():
    return contents_of(random_model(tiny_config("llama")))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def refusal(path):
    with pytest.raises(TypicaError) as caught:
        load_tokenizer(str(path))
        load(path, make_kernels("reference"))
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("general.type", "adapter", "only an adapter"),
        ("general.type", "mmproj", "only a projector"),
        ("llama.expert_count", 8, "a mixture of experts"),
        ("llama.block_count", 2**24, "block_count is 16777216"),
        ("llama.block_count", 1, "would leave out ('blk.1.attn_k.weight', of 9)"),
        ("llama.block_count", 3, "lacks weights that a causal language model needs"),
        ("llama.context_length", 2**31, "context_length is 2147483648"),
        ("llama.embedding_length", "wide", "embedding_length has the wrong type"),
        ("llama.feed_forward_length", 96, "shape [88, 64], and not [96, 64]"),
        ("llama.rope.scaling.type", "spiral", "is 'spiral'"),
        ("tokenizer.ggml.pre", "new\n", "pre-tokenizer 'new\\n': name the original"),
        ("tokenizer.ggml.model", "rwkv", "tokenizer 'rwkv': name the original"),
        ("tokenizer.ggml.merges", ["a b"], "'a b', which is not made of tokens"),
    ],
)
def test_metadata(contents, path, key, value, cause):
    contents.metadata[key] = value
    assert cause in refusal(contents.write(path))


INFINITE_SCALES = np.tile(np.uint8([0, 0x7C, *[1] * 32]), (259, 2))


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("blk.1.attn_q.bias", np.ones(64, np.float32), "would leave out"),
        ("output.weight", (INFINITE_SCALES, Type.Q8_0), "output.weight is NaN or inf"),
        ("output.weight", (np.ones((259, 64), np.int8), Type.I8), "in the type I8"),
        ("output_norm.weight", np.full(64, np.nan, np.float32), "NaN or infinite"),
        ("rope_freqs.weight", np.zeros(8, np.float32), "not finite and positive"),
    ],
)
def test_tensors(contents, path, name, tensor, cause):
    contents.tensors[name] = tensor
    assert cause in refusal(contents.write(path))


def test_other_architectures(contents, path):
    contents.architecture = "mamba"
    assert "the architecture 'mamba'" in refusal(contents.write(path))
    assert "only a projector" in refusal(Contents("clip").write(path))


def test_files_that_are_not_whole(contents, path):
    assert "There is no file" in refusal(path)
    data = contents.write(path).read_bytes()
    last_name = b"output.weight"
    type_place = data.rindex(last_name) + len(last_name) + 4 + 2 * 8
    cases = {
        b"": "is not a GGUF file",
        b"<!DOCTYPE html>": "is not a GGUF file",
        b"GGUF\1\0\0\0": "version 1 of GGUF",
        b"GGUF\0\0\0\3": "big-endian",
        data[:1000]: "cut off",
        data[:-100]: f"and it has {len(data) - 100:,}",
        data[:8] + struct.pack("<Q", 2**60) + data[16:]: f"claims {2**60:,} tensors",
        data[:type_place] + b"\xc8" + data[type_place + 1 :]: "the unknown type 200",
    }
    for damaged, cause in cases.items():
        path.write_bytes(damaged)
        assert cause in refusal(path)


def test_parts(contents, path):
    first = contents.write(path, tensors_a_part=8)
    second = path.with_name("model-00002-of-00003.gguf")
    assert f"is part 2 of 3: start from {first.name}" in refusal(second)
    second.unlink()
    assert f"is missing: put {second.name} beside it" in refusal(first)
    assert "found by their names" in refusal(first.rename(path))


def test_a_model_that_is_too_large_is_refused_unread(contents, path, monkeypatch):
    contents.write(path, Type.F16)
    monkeypatch.setattr("typica.model.refusals.spare_memory", lambda device: 200_000)
    monkeypatch.setattr("typica.model.refusals.GB", 1000)
    monkeypatch.delattr(GgufFile, "read")
    # In float32 the weights take twice their size in the file.
    assert (
        "200.0 GB free: free some memory, or choose a file of at most 75."
        in refusal(path)
    )


def test_a_damaged_header_never_makes_the_parser_allocate_or_crash(contents, path):
    data = contents.write(path).read_bytes()
    header_size = min(info.start for info in GgufFile.find(str(path)).tensors.values())
    chance = random.Random(0)
    refused = 0
    tracemalloc.start()
    try:
        for _ in range(400):
            damaged = bytearray(data)
            place = chance.randrange(header_size - 8)
            claim = chance.getrandbits(chance.choice([8, 20, 32, 40, 64]))
            damaged[place : place + 8] = struct.pack("<Q", claim)
            try:
                header = parse_header("file", len(data), iter([damaged]))
            except TypicaError as error:
                assert "\n" not in str(error)
                refused += 1
            else:
                ends = [info.start + info.nbytes for info in header.tensors]
                assert max(ends, default=0) <= len(data)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert refused > 200
    assert peak < 20 * len(data)
