# docker compose up, then OTEL_EXPORTER_OTLP_ENDPOINT=http://localhost:4318. See docs/stack.md.
name: roundtrace

x-after-volumes: &after-volumes
  volume-owner:
    condition: service_completed_successfully

services:
  # A new volume belongs to root, and these two images run as user 10001 with no folder of their own.
  volume-owner:
    image: busybox:1.37.0
    command: [chown, "10001:10001", /collector, /jaeger]
    network_mode: none
    volumes: [collector:/collector, jaeger:/jaeger]

  collector:
    image: otel/opentelemetry-collector-contrib:0.165.0
    command: [--config=/etc/collector-config.yaml]
    user: "10001:10001"
    environment:
      COLLECTOR_GRPC_ADDRESS: 0.0.0.0:4317
      COLLECTOR_HTTP_ADDRESS: 0.0.0.0:4318
      # By default the Collector sends traces to its own relay, which passes them on to Jaeger.
      TRACES_ENDPOINT: ${TRACES_ENDPOINT:-http://127.0.0.1:14319}
      JAEGER_ENDPOINT: ${JAEGER_ENDPOINT:-http://jaeger:4318}
      METRICS_ENDPOINT: ${METRICS_ENDPOINT:-http://prometheus:9090/api/v1/otlp}
      COLLECTOR_GIVE_UP_AFTER: ${COLLECTOR_GIVE_UP_AFTER:-0s}
      COLLECTOR_LOG_LEVEL: ${COLLECTOR_LOG_LEVEL:-info}
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
    volumes:
      - ./collector-config.yaml:/etc/collector-config.yaml:ro
      - collector:/var/lib/otelcol
    depends_on: *after-volumes
    restart: unless-stopped

  jaeger:
    # 2.21 removed the API that Grafana's Jaeger data source searches with.
    image: jaegertracing/jaeger:2.20.0
    command: [--config=/etc/jaeger.yaml]
    user: "10001:10001"
    ports: ["127.0.0.1:16686:16686"]
    volumes:
      - ./dashboards/servers/jaeger.yaml:/etc/jaeger.yaml:ro
      - jaeger:/data
    depends_on: *after-volumes
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.16.0
    command:
      - --config.file=/etc/roundtrace/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --web.enable-otlp-receiver
      - --web.external-url=http://localhost:9090
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./dashboards/servers:/etc/roundtrace:ro
      - prometheus:/prometheus
    restart: unless-stopped

  alertmanager:
    image: prom/alertmanager:v0.35.0
    command:
      - --config.file=/etc/roundtrace/alertmanager.yaml
      - --storage.path=/alertmanager
      - --cluster.listen-address=
      - --web.external-url=http://localhost:9093
    ports: ["127.0.0.1:9093:9093"]
    environment:
      # Compose recreates a container when a variable changes, but not when a config's content does.
      ALERT_WEBHOOK_URL: &webhook ${ALERT_WEBHOOK_URL:-http://host.docker.internal:5001/}
    configs:
      - source: webhook-url
        target: /etc/alertmanager/webhook-url
    extra_hosts: [host.docker.internal:host-gateway]
    volumes:
      - ./dashboards/servers:/etc/roundtrace:ro
      - alertmanager:/alertmanager
    restart: unless-stopped

  grafana:
    image: grafana/grafana:13.3.2
    environment:
      # There is no admin account at all; anyone on this machine may view.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/roundtrace/overview.json
      # Otherwise the data sources update themselves at start, whatever the image's tag.
      GF_PLUGINS_PREINSTALL_AUTO_UPDATE: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./dashboards/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./dashboards/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./dashboards/grafana:/etc/grafana/roundtrace:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

  demo:
    profiles: [demo]
    build:
      context: .
      dockerfile_inline: |
        FROM python:3.15.1-slim
        COPY pyproject.toml README.md LICENSE /roundtrace/
        COPY src /roundtrace/src
        RUN pip install --no-cache-dir "/roundtrace[demo]"
        USER nobody
    command: [roundtrace, demo, --traffic, --duration=900, "--refusal-rate=${REFUSAL_RATE:-0.01}"]
    environment:
      OTEL_EXPORTER_OTLP_ENDPOINT: http://collector:4318
    depends_on: [collector]

configs:
  webhook-url:
    content: *webhook

volumes:
  collector:
  jaeger:
  prometheus:
  alertmanager:
  grafana:
