import os
import re
import subprocess

import pytest

from tests.conftest import HAS_GPU, needs_simulation
from tests.models import tiny_config
from tests.serving import TYPICA
from tests.simulated_cuda.process import environment
from typica.kernels.interface import PRIMITIVES


def doctor(*arguments, **variables):
    """The exit status, the findings by subject, and the problems."""
    command = [*TYPICA, "doctor", *map(str, arguments)]
    result = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=600
    )
    assert "Traceback" not in result.stderr, result.stderr
    findings, _, problems = result.stdout.partition("\n\n")
    by_subject = dict(
        re.split("  +", line.strip(), maxsplit=1) for line in findings.splitlines()
    )
    return result.returncode, by_subject, problems.splitlines()[1:]


def test_it_needs_no_model_and_no_gpu_and_shows_no_key():
    status, findings, problems = doctor("--device=cpu", TYPICA_API_KEY="hunter2")
    assert (status, problems) == (0, [])
    assert {
        "Python",
        "torch",
        "Triton",
        "NVIDIA driver",
        "C compiler",
        "device",
        "memory",
    } <= set(findings)
    assert {findings[name] for name in (*PRIMITIVES, "graphs")} == {"ok"}
    assert "context" not in findings and "hunter2" not in str(findings)


def test_it_tells_the_context_from_a_config_alone(tmp_path):
    tiny_config("llama").save_pretrained(tmp_path)
    status, findings, _ = doctor(
        "--device=cpu", TYPICA_MODEL=str(tmp_path), TYPICA_KV_CACHE_GB=str(2**-12)
    )
    assert (status, findings["context"]) == (0, "320 tokens")


def test_what_would_stop_the_server_is_a_problem(tiny_folder):
    status, findings, (problem,) = doctor(
        tiny_folder, "--device=cpu", "--max-model-len=9999"
    )
    assert status == 1 and "torch" in findings and "lower --max-model-len" in problem


@pytest.mark.cuda
@needs_simulation
def test_it_names_a_replaced_kernel(tmp_path):
    simulated = environment(tmp_path / "report", idle_kernels=["_attend"])
    status, findings, problems = doctor("--dtype=float32", **simulated)
    assert status == 1
    assert findings["device"] == "cuda:0: A simulated card, compute capability 8.9"
    assert (findings["attend"], findings["norm"], findings["graphs"]) == (
        "replaced by plain torch",
        "ok",
        "off",
    )
    assert "`attend` disagrees" in problems[0]


@pytest.mark.cuda
@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_a_real_card_has_nothing_replaced():
    status, findings, problems = doctor()
    assert (status, problems, findings["kernels"], findings["graphs"]) == (
        0,
        [],
        "cuda, in bfloat16",
        "ok",
    )
