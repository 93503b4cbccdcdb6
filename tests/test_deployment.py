from pathlib import Path

import pytest
import yaml

from typica.settings import Settings

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("service", ["gpu", "cpu"])
def test_compose_passes_on_every_option(service):
    environment = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"][
        service
    ]["environment"]
    passed_on = {
        name
        for name, value in environment.items()
        if value is None or f"${{{name}" in value
    }
    options = {f"TYPICA_{name.upper()}" for name in Settings.model_fields}
    assert {name for name in passed_on if name.startswith("TYPICA_")} == options
