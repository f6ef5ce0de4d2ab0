import logging
import os
import socket
from pathlib import Path

import pytest

for variable in [
    name for name in os.environ if name.startswith(("OTEL_", "ANTHROPIC_", "OPENAI_"))
]:
    del os.environ[variable]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    AGNO_TELEMETRY="false",
    CREWAI_DISABLE_TELEMETRY="true",
    CREWAI_DISABLE_VERSION_CHECK="true",
    CREWAI_TESTING="true",
    CREWAI_TRACING_ENABLED="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    NO_PROXY="127.0.0.1,localhost",
)

from support.clients import Clients  # noqa: E402
from support.model import Model  # noqa: E402
from support.receiver import Receiver  # noqa: E402

import roundtrace  # noqa: E402
from roundtrace._base.safety import warn_once  # noqa: E402


class _Faults(logging.Handler):
    def __init__(self):
        super().__init__()
        self.swallowed = []

    def emit(self, record):
        if record.name != "roundtrace" or "roundtrace failed while" in record.getMessage():
            self.swallowed.append(self.format(record))

    def take(self):
        """For a test that expects faults."""
        swallowed, self.swallowed = self.swallowed, []
        return swallowed


@pytest.fixture(autouse=True)
def faults():
    """Fails a test in which our catcher swallowed a fault, or OpenTelemetry complained of us."""
    handler = _Faults()
    ours = logging.getLogger("roundtrace")
    ours.setLevel(logging.DEBUG)
    loggers = [
        ours,
        *map(
            logging.getLogger,
            ("opentelemetry.context", "opentelemetry.attributes", "opentelemetry.sdk"),
        ),
    ]
    for logger in loggers:
        logger.addHandler(handler)
    warn_once.cache_clear()
    yield handler
    for logger in loggers:
        logger.removeHandler(handler)
    assert not handler.swallowed, "\n".join(handler.swallowed)


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    resolve = socket.getaddrinfo

    def getaddrinfo(host, *args, **kwargs):
        assert host in ("127.0.0.1", "localhost", b"127.0.0.1"), f"a test tried to reach {host}"
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)


@pytest.fixture(scope="session")
def _model_server():
    server = Model()
    yield server
    server.stop()


@pytest.fixture
def model(_model_server):
    """The scripted model. A request that a real provider would reject fails the test."""
    _model_server.reset()
    yield _model_server
    assert not _model_server.rejections


@pytest.fixture(scope="session")
def clients(_model_server):
    made = Clients(_model_server.url)
    yield made
    made.close()


@pytest.fixture
def captured():
    with roundtrace.testing.capture() as captured:
        yield captured


@pytest.fixture
def receiver(request):
    started = Receiver(getattr(request, "param", "http"))
    yield started
    started.stop()


@pytest.fixture(scope="session")
def project():
    return Path(__file__).parent.parent
