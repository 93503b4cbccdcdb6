"""/metrics: its figures, its readers under deploy/, and its state after a soak."""

import re
from collections import Counter
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.soak import soak
from tests.operating import COMPLETIONS, open_stream, port_of, template_option
from tests.serving import serve, wait_for

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def server(tiny_folder, tmp_path_factory):
    """Its cache holds about 2,000 tokens."""
    template = template_option(tmp_path_factory.mktemp("template"))
    with serve(
        tiny_folder, template, "--kv-cache-gb=0.001", "--dtype=float32"
    ) as server:
        server.complete(
            "a", max_tokens=1
        )  # a metric with labels shows only once it has a value
        yield server


def samples(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def totals(server):
    return Counter(
        {
            (sample.name, *sample.labels.values()): sample.value
            for sample in samples(server)
        }
    )


def test_the_counters_agree_with_the_usage(server):
    before = totals(server)
    body = {"prompt": "x" * 100, "max_tokens": 5, "ignore_eos": True}
    server.ok(COMPLETIONS, **body, n=2)
    cached = server.ok(COMPLETIONS, **body)["usage"]["prompt_tokens_details"][
        "cached_tokens"
    ]
    server.refusal(COMPLETIONS, **body, top_p=2)
    server.http.get("/a/path/of/any/length")
    expected = {
        ("typica_prompt_tokens_total",): 200,
        ("typica_cached_prompt_tokens_total",): 96,
        ("typica_generated_tokens_total",): 15,
        ("typica_time_to_first_token_seconds_count",): 3,
        ("typica_inter_token_seconds_count",): 12,
        ("typica_finishes_total", "length"): 3,
        ("typica_http_responses_total", COMPLETIONS, "200"): 2,
        ("typica_http_responses_total", COMPLETIONS, "400"): 1,
        ("typica_http_responses_total", "-", "404"): 1,
    }
    added = totals(server) - before
    assert {key: added[key] for key in expected} == expected
    assert cached == 96


def test_the_gauges_follow_a_request_until_its_client_leaves(server):
    gauges = (
        "typica_requests_running",
        "typica_requests_waiting",
        "typica_kv_blocks_used",
    )
    stream = open_stream(server.http, n=100, max_tokens=1500)
    wait_for(lambda: all(map(server.metric, gauges)))
    stream.close()
    wait_for(lambda: not any(map(server.metric, gauges)))
    assert server.metric('typica_finishes_total{reason="cancelled"}') > 0


@pytest.mark.parametrize(
    "file",
    ["prometheus/rules.yml", "grafana/typica.json", "kubernetes/autoscaler.yaml"],
)
def test_deployment_files_name_only_metrics_that_exist(server, file):
    named = set(
        re.findall(r"\b(?:typica|process)_\w+", (ROOT / "deploy" / file).read_text())
    )
    assert named
    assert named <= {sample.name for sample in samples(server)}


def test_the_docs_list_every_metric(server):
    ours = {
        sample.name for sample in samples(server) if sample.name.startswith("typica_")
    }
    names = {
        re.sub("_(bucket|count|sum)$", "", name)
        for name in ours
        if not name.endswith("_created")
    }
    names.add("typica_fallback")  # it has a value only when something has fallen back
    assert (
        set(re.findall(r"`(typica_\w+)", (ROOT / "docs/operations.md").read_text()))
        == names
    )


def test_a_short_soak_leaves_nothing_behind(server):
    report = soak(server.process.pid, port_of(server), requests=1500, concurrency=256)
    assert report.faults == []
    assert report.outcomes.total() == 1500
    assert report.metric("typica_preemptions_total") > 0
    assert "Traceback" not in server.log and " failed: " not in server.log
