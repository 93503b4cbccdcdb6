import weakref

import numpy as np
import pytest
import torch

from tests.engine.driving import new_engine, request, run
from tests.models import save_tiny_model, tiny_config
from typica.engine.config import EngineConfig
from typica.engine.startup import start_engine
from typica.engine.trials import run_largest_steps
from typica.errors import TypicaError
from typica.kernels.cpu.backend import CpuKernels
from typica.kernels.devices import choose_dtype
from typica.model.capacity import Capacity
from typica.model.checkpoint import Checkpoint
from typica.model.executor import Executor
from typica.model.fallback.loading import load_model
from typica.text.tokenizer import load_tokenizer


def start(folder, **settings):
    config = EngineConfig(model=str(folder), **{"device": "cpu"} | settings)
    return start_engine(
        config, load_tokenizer(str(folder), dummy=config.load_format == "dummy")
    )


@pytest.mark.parametrize(
    "settings", [{}, {"kernels": "reference"}, {"dtype": "float16"}, {"graphs": False}]
)
def test_a_config_alone_runs_with_dummy_weights(tmp_path, settings):
    tiny_config("llama").save_pretrained(tmp_path)
    engine = start(tmp_path, load_format="dummy", **settings)
    assert len(run(engine, [request(0, [1, 2], 5, ignore_eos=True)])[0, 0].tokens) == 5


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_the_cache_fills_its_share_and_leaves_room_for_the_largest_step(
    tmp_path,
):
    tiny_config(
        "llama", vocab_size=128256, head_dim=128, num_hidden_layers=8
    ).save_pretrained(tmp_path)
    engine = start(
        tmp_path,
        load_format="dummy",
        device="cuda",
        dtype="bfloat16",
        gpu_memory_utilization=0.3,
    )
    run_largest_steps(engine.capacity, engine.executor.layout, lambda _: engine)
    free, total = torch.cuda.mem_get_info()
    assert 0.3 * total - 2**31 < total - free <= 0.3 * total


def test_the_trial_that_sizes_a_gpus_cache_runs_the_largest_steps(
    tiny_folder, monkeypatch
):
    engine = start(tiny_folder, max_num_seqs=8, max_model_len=100)
    shapes = []
    execute = Executor.execute

    def watched(executor, step, drawn):
        output = execute(executor, step, drawn)
        rows = len(output.draw_logits) + sum(map(len, output.scored_logits))
        shapes.append((len(step.slices), rows))
        return output

    monkeypatch.setattr(Executor, "execute", watched)
    run_largest_steps(engine.capacity, engine.executor.layout, lambda _: engine)
    assert np.max(shapes, axis=0).tolist() == [8, 256]


def test_the_trial_engines_buffers_are_freed(tiny_folder):
    executor = start(tiny_folder).executor
    logits = []

    def watched_engine(capacity):
        engine = new_engine(
            executor.decoder, blocks=capacity.blocks, sequences=4, tokens=64
        )
        logits.append(weakref.ref(engine.executor._logits))
        return engine

    run_largest_steps(Capacity(0, 64, 4, 64), executor.layout, watched_engine)
    assert logits[0]() is None


def test_the_context_shrinks_to_the_cache_unless_it_was_asked_for(tiny_folder):
    assert start(tiny_folder, kv_cache_gb=2**-12).capacity.context == 320
    with pytest.raises(TypicaError, match="only 320 tokens: raise --kv-cache-gb"):
        start(tiny_folder, kv_cache_gb=2**-12, max_model_len=1000)


def test_loading_takes_no_kernels_from_the_hub(tiny_folder):
    checkpoint = Checkpoint.open(str(tiny_folder))
    assert not load_model(checkpoint, torch.device("cpu"), torch.float32).use_kernels


def test_a_wrong_cpu_kernel_leaves_everything_to_plain_torch(tiny_folder, monkeypatch):
    expected = run(start(tiny_folder), [request(0, [1, 2])])[0, 0].tokens
    monkeypatch.setattr(CpuKernels, "draw", lambda *_: None)
    engine = start(tiny_folder)
    assert run(engine, [request(0, [1, 2])])[0, 0].tokens == expected
    assert (
        engine.kernels.name == "reference"
        and "`draw` disagrees" in engine.fallbacks["attend"]
    )
    rounded = start(tiny_folder, quantization="int8")
    assert len(run(rounded, [request(0, [1, 2])])[0, 0].tokens) == len(expected)


@pytest.mark.parametrize("checkpoint", [torch.float32, torch.float16, None])
def test_auto_never_narrows_a_checkpoint(checkpoint):
    assert choose_dtype("auto", checkpoint, torch.device("cpu")) == torch.float32


def test_int8_is_refused_where_it_would_do_nothing(tmp_path):
    with pytest.raises(
        TypicaError, match="--quantization int8 needs a fused architecture"
    ):
        start(save_tiny_model(tmp_path, "olmo2"), quantization="int8")
