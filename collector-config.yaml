# OTLP in; traces to Jaeger and metrics to Prometheus, or to any back ends that take OTLP over HTTP.
# Every address comes from the environment. The defaults suit back ends on the same machine.
#
# Traces wait in a queue on disk, and go from there to TRACES_ENDPOINT unchanged. By default that
# is the relay, a second pipeline of this Collector, which fits them to Jaeger's store. The relay
# comes after the queue so that it also mends the spans that are already waiting there.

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
  otlp/relay:
    protocols:
      http:
        endpoint: ${env:COLLECTOR_RELAY_ADDRESS:-127.0.0.1:14319}
        max_request_body_size: 67108864  # above anything that the queue holds
        write_timeout: &patience 2m

# No batch processor: it would acknowledge data that it holds only in memory.
processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: ${env:COLLECTOR_MEMORY_MIB:-512}

  # Jaeger's Badger store makes an index key of each attribute. If one key is over 65,000 bytes, or
  # a span's keys are over 10 MB together, it answers as in an outage and quotes the span in its
  # error. These steps keep every span within both limits. docs/stack.md lists what they do.
  transform/jaeger:
    error_mode: silent  # an error's text may quote the span
    trace_statements:
      # Jaeger writes the resource and the scope again with every span, so they get little room.
      - statements:
          - set(resource.cache["count"], Len(resource.attributes))
          - limit(resource.attributes, 128, ["service.name"])
          - delete_matching_keys(resource.attributes, "(?s)^.{257}")
          - stringify_all(resource.attributes) where Len(ToKeyValueString(resource.attributes)) > 10000
          - truncate_all(resource.attributes, 2000, true, "[cut]") where Len(ToKeyValueString(resource.attributes)) > 10000
          - set(resource.attributes["service.name"], Concat([Substring(resource.attributes["service.name"], 0, 250, true), "[cut]"], ""))
            where Len(resource.attributes["service.name"]) > 255
          - set(resource.attributes["roundtrace.dropped_attributes"], resource.cache["count"] - Len(resource.attributes))
            where resource.cache["count"] > Len(resource.attributes)
      - statements:
          - set(scope.name, Concat([Substring(scope.name, 0, 2000, true), "[cut]"], "")) where Len(scope.name) > 2000
          - set(scope.version, Concat([Substring(scope.version, 0, 2000, true), "[cut]"], "")) where Len(scope.version) > 2000

      - statements:
          - set(span.name, Concat([Substring(span.name, 0, 30000, true), "[cut]"], "")) where Len(span.name) > 30000
          - set(span.status.message, Concat([Substring(span.status.message, 0, 60000, true), "[cut]"], "")) where Len(span.status.message) > 60000
          - set(span.trace_state, Concat([Substring(span.trace_state, 0, 60000, true), "[cut]"], "")) where Len(span.trace_state) > 60000

      # A value can be six times as long in the index as it is here, so up to 10,000 bytes are safe.
      - conditions: &large [Len(ToKeyValueString(span.attributes)) > 10000]
        statements:
          - set(span.cache["count"], Len(span.attributes))
          - limit(span.attributes, 2000, [])
          - delete_matching_keys(span.attributes, "(?s)^.{257}|\\x{FFFD}")
          - set(span.attributes["roundtrace.dropped_attributes"], span.cache["count"] - Len(span.attributes))
            where span.cache["count"] > Len(span.attributes)
          # Jaeger would store a text with a broken character as bytes, at twice the length.
          - replace_all_patterns(span.attributes, "value", "\\x{FFFD}", "\uFFFD")
          # Our content becomes JSON text, and a temporary list names the attributes that hold it.
          - set(span.cache["content"], span.attributes)
          - keep_keys(span.cache["content"], [
              "gen_ai.input.messages", "gen_ai.output.messages", "gen_ai.system_instructions",
              "gen_ai.tool.definitions", "gen_ai.tool.call.arguments", "gen_ai.tool.call.result"])
          - stringify_all(span.cache["content"])
          - merge_maps(span.attributes, span.cache["content"], "update")
          - set(span.attributes["roundtrace.unsplit"], Keys(span.cache["content"])) where Len(span.cache["content"]) > 0

      # This splits the first attribute on that list into NAME.0, NAME.1 and so on, if it is long.
      # The language has no loops, so the steps are repeated: 28 parts hold 256 KiB of the
      # characters that JSON writes as six bytes each.
      - &split
        conditions: ['span.attributes["roundtrace.unsplit"] != nil and Len(span.attributes["roundtrace.unsplit"]) > 0']
        statements: [
          'set(span.cache["key"], span.attributes["roundtrace.unsplit"][0])',
          'delete_index(span.attributes["roundtrace.unsplit"], 0)',
          'set(span.cache["rest"], span.attributes[span.cache["key"]])',
          &take 'append(span.cache["parts"], Substring(span.cache["rest"], 0, 60000, true)) where Len(span.cache["rest"]) > 60000',
          &skip 'set(span.cache["rest"], TrimPrefix(span.cache["rest"], Substring(span.cache["rest"], 0, 60000, true))) where Len(span.cache["rest"]) > 60000',
          *take, *skip, *take, *skip, *take, *skip, *take, *skip, *take, *skip, *take, *skip, *take, *skip,
          *take, *skip, *take, *skip, *take, *skip, *take, *skip, *take, *skip, *take, *skip, *take, *skip,
          *take, *skip, *take, *skip, *take, *skip, *take, *skip, *take, *skip, *take, *skip, *take, *skip,
          *take, *skip, *take, *skip, *take, *skip, *take, *skip, *take, *skip,
          'append(span.cache["parts"], span.cache["rest"]) where span.cache["parts"] != nil',
          'set(span.cache["split"][span.cache["key"]], span.cache["parts"]) where span.cache["parts"] != nil',
          'flatten(span.cache["split"]) where span.cache["parts"] != nil',
          'delete_key(span.attributes, span.cache["key"]) where span.cache["parts"] != nil',
          'merge_maps(span.attributes, span.cache["split"], "upsert") where span.cache["parts"] != nil',
        ]
      - *split
      - *split
      - *split
      - *split
      - *split

      # Whatever is still too long is cut. Only text can be, so bulky lists, maps and bytes become text.
      - conditions: *large
        statements:
          - delete_key(span.attributes, "roundtrace.unsplit")
          - set(span.cache["without text"], span.attributes)
          - truncate_all(span.cache["without text"], 0)
          - stringify_all(span.attributes) where Len(ToKeyValueString(span.cache["without text"])) > 10000
          - truncate_all(span.attributes, 60000, true, "[cut]")
          - truncate_all(span.attributes, 2000, true, "[cut]") where Len(ToKeyValueString(span.attributes)) > 7000000

      - conditions: [Len(ToKeyValueString(spanevent.attributes)) > 10000]
        statements:
          - set(spanevent.cache["count"], Len(spanevent.attributes))
          - limit(spanevent.attributes, 2000, [])
          - delete_matching_keys(spanevent.attributes, "(?s)^.{257}|\\x{FFFD}")
          - stringify_all(spanevent.attributes)
          - replace_all_patterns(spanevent.attributes, "value", "\\x{FFFD}", "\uFFFD")
          - truncate_all(spanevent.attributes, 60000, true, "[cut]")
          - set(spanevent.attributes["roundtrace.dropped_attributes"], spanevent.cache["count"] - Len(spanevent.attributes))
            where spanevent.cache["count"] > Len(spanevent.attributes)

      # Events share the room that the attributes have left, and those that do not fit keep only
      # their time. Each key costs up to 300 bytes besides its text. "to come" counts down a span's
      # events, so it is zero when the next span begins.
      - shared_cache: true
        statements:
          - set(spanevent.name, Concat([Substring(spanevent.name, 0, 30000, true), "[cut]"], "")) where Len(spanevent.name) > 30000
          - >-
            set(spanevent.cache, {"to come": Len(span.events), "full": false,
            "room": 8000000 - Len(ToKeyValueString(span.attributes)) - 300 * Len(span.attributes)})
            where spanevent.cache["to come"] == nil or spanevent.cache["to come"] == 0
          - set(spanevent.cache["room"], spanevent.cache["room"] - 300 - Len(spanevent.name)
            - 300 * Len(spanevent.attributes) - 6 * Len(ToKeyValueString(spanevent.attributes)))
          - set(span.attributes["roundtrace.emptied_events"], spanevent.cache["to come"])
            where spanevent.cache["room"] < 0 and spanevent.cache["full"] == false
          - set(spanevent.cache["full"], true) where spanevent.cache["room"] < 0
          - set(spanevent.name, "") where spanevent.cache["full"] == true
          - limit(spanevent.attributes, 0, []) where spanevent.cache["full"] == true
          - set(spanevent.cache["to come"], spanevent.cache["to come"] - 1)

exporters:
  # A queue's file is named after its exporter, so a new name would leave the old queue behind.
  otlp_http/traces:
    endpoint: ${env:TRACES_ENDPOINT:-http://${env:COLLECTOR_RELAY_ADDRESS:-127.0.0.1:14319}}
    timeout: *patience
    retry_on_failure: &retry
      initial_interval: 1s
      max_interval: 10s
      # Zero means never give up; a full queue refuses new data instead.
      max_elapsed_time: ${env:COLLECTOR_GIVE_UP_AFTER:-0s}
    sending_queue:
      <<: &queue
        storage: file_storage
        sizer: bytes
        queue_size: 1073741824
      num_consumers: 4
      # A request with too many spans to store before the timeout would be sent again for ever.
      batch: {sizer: items, min_size: 0, max_size: 1000}
  # The relay has no queue and no retries, so a span stays on disk until Jaeger has taken it.
  otlp_http/jaeger:
    endpoint: ${env:JAEGER_ENDPOINT:-http://127.0.0.1:14318}
    timeout: *patience
    retry_on_failure: {enabled: false}
    sending_queue: {enabled: false}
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
    # No memory limiter here: this pipeline is what empties the queue.
    traces/relay:
      receivers: [otlp/relay]
      processors: [transform/jaeger]
      exporters: [otlp_http/jaeger]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/metrics]
  telemetry:
    logs:
      level: ${env:COLLECTOR_LOG_LEVEL:-info}
      disable_stacktrace: true  # the relay reports every failed attempt of an outage as an error
    metrics:
      level: none
