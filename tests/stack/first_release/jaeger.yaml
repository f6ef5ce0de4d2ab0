# Jaeger 2 on one machine, with a week of traces on disk.

extensions:
  jaeger_storage:
    backends:
      disk:
        badger:
          directories:
            keys: ${env:JAEGER_DATA_DIR:-/data}/keys
            values: ${env:JAEGER_DATA_DIR:-/data}/values
          ephemeral: false
          ttl:
            spans: 168h
  jaeger_query:
    storage:
      traces: disk
    http:
      endpoint: ${env:JAEGER_UI_ADDRESS:-0.0.0.0:16686}
    grpc:
      endpoint: ${env:JAEGER_QUERY_GRPC_ADDRESS:-127.0.0.1:16685}

receivers:
  otlp:
    protocols:
      http:
        endpoint: ${env:JAEGER_OTLP_ADDRESS:-0.0.0.0:4318}
        max_request_body_size: 67108864  # above anything that the Collector accepts

exporters:
  jaeger_storage_exporter:
    trace_storage: disk

service:
  extensions: [jaeger_storage, jaeger_query]
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [jaeger_storage_exporter]
  telemetry:
    metrics:
      level: none
