import math

import pytest

from tests.models import SMOL
from typica.api.presets import apply_preset, load_presets
from typica.errors import TypicaError
from typica.sampling.params import SamplingParams

FILE = """version = 1

[story]
typical_p_sigma = 0.5
temperature = 1.2
temperature_last = true
banned_strings = ["a testament to"]
"""


def load(tmp_path, content):
    path = tmp_path / "presets.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_presets(path)


def test_shipped_presets_are_listed_and_apply_through_a_clients_off_values(smol):
    names = [model["id"] for model in smol.http.get("/v1/models").json()["data"]]
    assert names == [
        SMOL,
        *(f"{SMOL}:{name}" for name in ("typical", "sigma", "lambda", "delta")),
    ]
    reply = smol.ok(
        "/v1/completions",
        model=names[2],
        prompt="Once",
        typical_p=1,
        temperature=1,
        seed=3,
    )
    assert reply["model"] == names[2]
    assert (
        reply["choices"][0]
        == smol.complete("Once", typical_p=0.35, typical_p_sigma=0.5, seed=3)
        != smol.complete("Once", seed=3)
    )


def test_a_preset_fills_what_is_off_and_a_sent_flag_wins(tmp_path):
    sent = SamplingParams(
        typical_p=1,
        typical_p_sigma=0,
        temperature=0.7,
        temperature_last=False,
        banned_strings=[],
        top_k=-1,
    )
    expected = SamplingParams(
        typical_p=0.35,
        typical_p_sigma=0.5,
        temperature=0.7,
        banned_strings=["a testament to"],
    )
    assert (
        apply_preset(sent, load(tmp_path, FILE)["story"]).model_dump()
        == expected.model_dump()
    )


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + FILE,
        FILE.replace("\n", "\r\n"),
        FILE.replace("temperature =", "Temperature ="),
        FILE[11:],
    ],
)
def test_a_file_as_people_save_it(tmp_path, saved):
    assert load(tmp_path, saved) == load(tmp_path, FILE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "[a]\ntypical_p = 2",
            "preset 'a', key typical_p: Input should be less than or equal to 1",
        ),
        (
            "[a]\ntypical_sigma = 1",
            "preset 'a': 'typical_sigma' is not a sampling field. "
            "Did you mean typical_p_sigma",
        ),
        ("[a]\ntop_k = 1\nTOP_K = 2", "'TOP_K' is set twice"),
        ("typical_p = 0.5", "'typical_p' stands outside any preset"),
        ('["a b"]', "a name may hold only"),
        ("[a]\ntypical_p = 0,5", r"not valid TOML.*line 2"),
        ("version = 2", "not in version 1"),
        (FILE.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, content, message):
    with pytest.raises(TypicaError, match=message):
        load(tmp_path, content)


@pytest.mark.parametrize(
    ("preset", "sent", "bounds"),
    [
        ("dynatemp_range = 0.5", {"temperature": 0.6}, (0.1, 1.1)),
        (
            "dynatemp_range = 0.5",
            {"temperature": 0.6, "dynatemp_min": 1, "dynatemp_range": 0},
            (0.1, 1.1),
        ),
        ("dynatemp_range = 0.5", {"dynatemp_range": 0.2}, (0.8, 1.2)),
        ("dynatemp_range = 0.5", {"dynatemp_max": 3}, (0.5, 3)),
        ("dynatemp_range = 0.5\ntemperature = 2", {"temperature": 1}, (1.5, 2.5)),
        ("dynatemp_range = 0.5\ndynatemp_min = 0.3", {"temperature": 0.6}, (0.3, 1.1)),
        ("temperature = 2", {"dynatemp_range": 0.5}, (1.5, 2.5)),
        (
            "dynamic_temperature = true\ndynatemp_max = 2",
            {"dynatemp_range": 0.2},
            (0.8, 1.2),
        ),
    ],
    ids=str,
)
def test_a_range_of_temperatures_follows_the_values_that_apply(
    tmp_path, preset, sent, bounds
):
    params = apply_preset(SamplingParams(**sent), load(tmp_path, f"[a]\n{preset}")["a"])
    assert params.dynamic_temperature
    assert (params.dynatemp_min, params.dynatemp_max) == pytest.approx(bounds)


def test_biases_in_a_version_1_file(tmp_path):
    preset = load(
        tmp_path, "version = 1\n[a]\nlogit_bias = {5 = -100, 6 = true, 7 = false}"
    )["a"]
    assert apply_preset(SamplingParams(logit_bias=[]), preset).biases[1].tolist() == [
        -100,
        1,
        -math.inf,
    ]
