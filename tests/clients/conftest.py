import pytest
from support.examples import provider_environment


@pytest.fixture(autouse=True)
def providers_point_at_the_scripted_model(model, monkeypatch):
    for name, value in provider_environment(model.url).items():
        monkeypatch.setenv(name, value)
