"""The real servers on loopback, started with the shipped files."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import httpx2
from support.model import QuietHandler, QuietServer

PROJECT = Path(__file__).parents[2]
SHIPPED = PROJECT / "dashboards" / "servers"
BIN = Path(os.environ.get("STACK_DIR", Path.home() / ".cache" / "roundtrace-stack")) / "bin"


def eventually(condition, seconds=60):
    """The first truthy result of `condition`, which may raise while a server is starting."""
    deadline, last = time.monotonic() + seconds, None
    while time.monotonic() < deadline:
        try:
            if last := condition():
                return last
        except httpx2.HTTPError as error:
            last = error
        time.sleep(0.25)
    raise AssertionError(f"still {last!r} after {seconds} s")


def free_addresses(*names):
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in names]
        return {
            name: f"127.0.0.1:{s.getsockname()[1]}" for name, s in zip(names, sockets, strict=True)
        }


class _Webhook(QuietHandler):
    def do_POST(self):  # noqa: N802
        self.server.alerts += json.loads(self.read_body())["alerts"]
        self.send_whole(200, "text/plain", b"")


class Stack:
    def __init__(self, folder, collector_overlay=None):
        self.folder, self._overlay = folder, collector_overlay
        self.collector_config = PROJECT / "collector-config.yaml"
        self.jaeger_config = SHIPPED / "jaeger.yaml"
        self.variables = {}
        self.at = free_addresses(
            *("grpc", "http", "relay"),
            *("jaeger", "jaeger_otlp", "jaeger_grpc"),
            *("prometheus", "alertmanager"),
        )
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{self.at['http']}"}
        self.webhook = QuietServer(_Webhook)
        self.webhook.alerts = []
        self._running = {}
        # These two servers cannot read an address from the environment.
        shutil.copytree(SHIPPED, folder / "config")
        (folder / "webhook-url").write_text(self.webhook.url)
        self._point("prometheus.yaml", "alertmanager:9093", self.at["alertmanager"])
        self._point(
            "alertmanager.yaml", "/etc/alertmanager/webhook-url", str(folder / "webhook-url")
        )

    def _point(self, name, shipped, local):
        path = self.folder / "config" / name
        assert shipped in path.read_text()
        path.write_text(path.read_text().replace(shipped, local))

    def _commands(self):
        at, overlay = self.at, [f"--config={self._overlay}"] if self._overlay else []
        return {
            "otelcol": ([f"--config={self.collector_config}", *overlay], at["http"]),
            "jaeger": ([f"--config={self.jaeger_config}"], f"{at['jaeger']}/api/v3/services"),
            "prometheus": (
                [
                    "--config.file=config/prometheus.yaml",
                    "--web.enable-otlp-receiver",
                    f"--web.listen-address={at['prometheus']}",
                ],
                f"{at['prometheus']}/-/ready",
            ),
            "alertmanager": (
                [
                    "--config.file=config/alertmanager.yaml",
                    "--storage.path=silences",
                    "--cluster.listen-address=",
                    f"--web.listen-address={at['alertmanager']}",
                ],
                f"{at['alertmanager']}/-/ready",
            ),
        }

    def start(self, *names):
        at = self.at
        inherited = {name: value for name, value in os.environ.items() if name != "TRACES_ENDPOINT"}
        env = inherited | {
            "COLLECTOR_GRPC_ADDRESS": at["grpc"],
            "COLLECTOR_HTTP_ADDRESS": at["http"],
            "COLLECTOR_QUEUE_DIR": str(self.folder / "queue"),
            "COLLECTOR_RELAY_ADDRESS": at["relay"],
            "JAEGER_ENDPOINT": f"http://{at['jaeger_otlp']}",
            "METRICS_ENDPOINT": f"http://{at['prometheus']}/api/v1/otlp",
            "JAEGER_DATA_DIR": str(self.folder / "traces"),
            "JAEGER_UI_ADDRESS": at["jaeger"],
            "JAEGER_QUERY_GRPC_ADDRESS": at["jaeger_grpc"],
            "JAEGER_OTLP_ADDRESS": at["jaeger_otlp"],
            "OTEL_TRACES_SAMPLER": "always_off",  # Jaeger would trace itself, to port 4317
            **self.variables,
        }
        for name in names or self._commands():
            arguments, ready = self._commands()[name]
            with (self.folder / f"{name}.log").open("a") as log:
                self._running[name] = subprocess.Popen(
                    [BIN / name, *arguments], cwd=self.folder, env=env, stdout=log, stderr=log
                )
            eventually(lambda name=name, ready=ready: self._answers(name, ready))

    def _answers(self, name, address):
        assert self._running[name].poll() is None, self.log(name)
        return httpx2.get(f"http://{address}").status_code < 500

    def log(self, name):
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def stop(self, *names, kill=False):
        for name in names or list(self._running):
            process = self._running.pop(name)
            process.kill() if kill else process.terminate()
            process.wait(60)

    def close(self):
        self.stop(kill=True)
        self.webhook.stop()

    def prometheus(self, path, **parameters):
        reply = httpx2.get(
            f"http://{self.at['prometheus']}/api/v1/{path}", params=parameters
        ).json()
        assert reply["status"] == "success", reply
        return reply["data"]

    def value(self, query):
        return sum(
            float(series["value"][1]) for series in self.prometheus("query", query=query)["result"]
        )

    def traces(self, service, tags=None, **parameters):
        """Through the API that both Jaeger's UI and Grafana search with."""
        parameters = {
            "service": service,
            "tags": json.dumps(tags or {}),
            "limit": 1000,
            **parameters,
        }
        return httpx2.get(
            f"http://{self.at['jaeger']}/api/traces", params=parameters, timeout=30
        ).json()["data"]

    def notified(self, status):
        return {
            (alert["labels"]["alertname"], alert["labels"]["service_name"]): alert
            for alert in list(self.webhook.alerts)
            if alert["status"] == status
        }
