# OTLP in; traces to Jaeger and metrics to Prometheus, or to any back ends that take OTLP over HTTP.
# Every address comes from the environment. The defaults suit back ends on the same machine.

extensions:
  file_storage:
    directory: ${env:COLLECTOR_QUEUE_DIR:-/var/lib/otelcol}
    create_directory: true
    fsync: true
    compaction:
      directory: ${env:COLLECTOR_QUEUE_DIR:-/var/lib/otelcol}
      on_rebound: true

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:COLLECTOR_GRPC_ADDRESS:-127.0.0.1:4317}
        # An application's own batch processor does not split batches by size.
        max_recv_msg_size_mib: 20
      http:
        endpoint: ${env:COLLECTOR_HTTP_ADDRESS:-127.0.0.1:4318}

# No batch processor: it would acknowledge data that it holds only in memory.
processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: ${env:COLLECTOR_MEMORY_MIB:-512}

exporters:
  otlp_http/traces:
    endpoint: ${env:TRACES_ENDPOINT:-http://127.0.0.1:14318}
    retry_on_failure: &retry
      initial_interval: 1s
      max_interval: 10s
      max_elapsed_time: 0s  # never give up; a full queue refuses new data instead
    sending_queue:
      <<: &queue
        storage: file_storage
        sizer: bytes
        queue_size: 1073741824
      num_consumers: 4
  otlp_http/metrics:
    endpoint: ${env:METRICS_ENDPOINT:-http://127.0.0.1:9090/api/v1/otlp}
    retry_on_failure: *retry
    sending_queue:
      <<: *queue
      num_consumers: 1  # keeps each series' samples in order

service:
  extensions: [file_storage]
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/traces]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/metrics]
  telemetry:
    metrics:
      level: none
