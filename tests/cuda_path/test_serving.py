"""The real command on `--device cuda`: on the card if there is one, and otherwise on
the simulated device.
"""

import pytest
from openai import OpenAI

from tests.conftest import HAS_GPU, needs_simulation
from tests.serving import serve
from tests.simulated_cuda.process import environment, read_report

pytestmark = pytest.mark.cuda

SMALL = [
    "--dtype=float32",
    "--max-num-seqs=4",
    "--max-step-tokens=16",
    "--kv-cache-gb=0.002",
]
TYPICAL = {
    "typical_p": 0.5,
    "typical_p_sigma": 0.5,
    "typical_p_lambda": 1.5,
    "typical_p_delta": 0.2,
}


def stream_texts(server):
    client = OpenAI(base_url=f"{server.url}/v1", api_key="none")
    chunks = client.completions.create(
        model="",
        prompt=["The ferry left at dawn, with nobody at the wheel.", "Once"],
        max_tokens=24,
        seed=7,
        stream=True,
        extra_body=TYPICAL | {"ignore_eos": True, "trace": True},
    )
    tokens = [[], []]
    texts = ["", ""]
    for chunk in chunks:
        (choice,) = chunk.choices
        tokens[choice.index] += [(token["id"], token["kept"]) for token in choice.trace]
        texts[choice.index] += choice.text
    assert list(map(len, tokens)) == [24, 24]
    return texts, tokens


@pytest.fixture(scope="module")
def on_the_cpu(tiny_folder):
    with serve(tiny_folder, *SMALL) as server:
        return stream_texts(server)


def test_seeded_typical_text_is_the_cpus(tiny_folder, on_the_cpu, tmp_path):
    report = tmp_path / "report"
    with serve(
        tiny_folder, *SMALL, "--device=cuda", **({} if HAS_GPU else environment(report))
    ) as server:
        assert stream_texts(server) == on_the_cpu
        assert "onto cuda:0" in server.log
        assert "\ntypica_fallbacks 0.0\n" in server.http.get("/metrics").text
    if not HAS_GPU:
        seen = read_report(report)
        assert seen["faults"] == []
        assert seen["replays"] >= 24 <= seen["waits"] <= seen["steps"]


@needs_simulation
def test_wrong_kernels_are_replaced_and_the_text_stays_right(
    tiny_folder, on_the_cpu, tmp_path
):
    simulated = environment(tmp_path / "report", idle_kernels=["_attend", "_search"])
    with serve(tiny_folder, *SMALL, "--device=auto", **simulated) as server:
        assert stream_texts(server) == on_the_cpu
        assert server.metric("typica_fallbacks") == 3
        for part in ("attend", "keep_band", "graphs"):
            assert server.metric(f'typica_fallback{{part="{part}"}}') == 1
        assert "`keep_band` will run in plain torch" in server.log
        assert "without graphs" in server.log
