# Start Prometheus with --web.enable-otlp-receiver: the Collector pushes, and nothing is scraped.

global:
  evaluation_interval: 15s

otlp:
  promote_resource_attributes: [service.name]

storage:
  tsdb:
    # The Collector's queue delivers old samples after an outage.
    out_of_order_time_window: 24h

rule_files:
  - rules.yaml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]
