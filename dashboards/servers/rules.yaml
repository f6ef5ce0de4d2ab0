groups:
  # One group, so that each rule sees the fresh results of those above it.
  - name: roundtrace
    rules:
      # The thresholds. An alert needs its rate above the first, and its traffic at the second.
      - record: roundtrace:threshold:model_refusal_rate
        expr: vector(0.1)
      - record: roundtrace:threshold:tool_refusal_rate
        expr: vector(0.1)
      - record: roundtrace:threshold:decline_rise
        expr: vector(0.1)
      - record: roundtrace:threshold:round_limit_rate
        expr: vector(0.2)
      - record: roundtrace:threshold:stuck_rate
        expr: vector(0.1)
      - record: roundtrace:threshold:repeat_rate
        expr: vector(0.2)
      - record: roundtrace:threshold:provider_error_rate
        expr: vector(0.1)
      - record: roundtrace:threshold:usd_an_hour
        expr: vector(25)
      - record: roundtrace:threshold:hanging_seconds
        expr: vector(1800)
      # For an agent below the traffic floors, over six hours: the rate, and the least bad outcomes.
      - record: roundtrace:threshold:quiet_rate
        expr: vector(0.5)
      - record: roundtrace:threshold:quiet_count
        expr: vector(5)
      - record: roundtrace:threshold:least_rounds
        expr: vector(20)
      - record: roundtrace:threshold:least_tool_calls
        expr: vector(10)
      - record: roundtrace:threshold:least_runs
        expr: vector(10)

      # Exact counts for the last ten minutes. rate() and increase() miss all that a series holds
      # when it first appears, and every new process starts new series. So each count is a series'
      # latest value less its value before the window, or the whole of it if it is new or was reset.
      # That earlier value is looked for over a day, as a frozen process exports nothing meanwhile.
      - record: roundtrace:rounds:count10m
        expr: |
          sum by (service_name, gen_ai_agent_name, gen_ai_request_model, roundtrace_round_outcome) (
            (last_over_time(roundtrace_rounds_total[10m]) - last_over_time(roundtrace_rounds_total[1d] offset 10m) >= 0)
            or last_over_time(roundtrace_rounds_total[10m])
          )
      - record: roundtrace:tool_calls:count10m
        expr: |
          sum by (service_name, gen_ai_agent_name, gen_ai_tool_name, roundtrace_tool_outcome) (
            (last_over_time(roundtrace_tool_calls_total[10m]) - last_over_time(roundtrace_tool_calls_total[1d] offset 10m) >= 0)
            or last_over_time(roundtrace_tool_calls_total[10m])
          )
      - record: roundtrace:runs:count10m
        expr: |
          sum by (service_name, gen_ai_agent_name, roundtrace_run_outcome) (
            (last_over_time(roundtrace_runs_total[10m]) - last_over_time(roundtrace_runs_total[1d] offset 10m) >= 0)
            or last_over_time(roundtrace_runs_total[10m])
          )
      - record: roundtrace:guard_events:count10m
        expr: |
          sum by (service_name, gen_ai_agent_name, roundtrace_guard_event, roundtrace_guard_level) (
            (last_over_time(roundtrace_guard_events_total[10m]) - last_over_time(roundtrace_guard_events_total[1d] offset 10m) >= 0)
            or last_over_time(roundtrace_guard_events_total[10m])
          )
      - record: roundtrace:declines:count10m
        expr: |
          sum by (service_name, gen_ai_agent_name) (
            (last_over_time(roundtrace_declines_in_text_total[10m]) - last_over_time(roundtrace_declines_in_text_total[1d] offset 10m) >= 0)
            or last_over_time(roundtrace_declines_in_text_total[10m])
          )
      # What the processes of the day before the last hour had counted by then.
      - record: roundtrace:answers:before
        expr: |
          sum by (service_name, gen_ai_agent_name) (last_over_time(roundtrace_rounds_total{roundtrace_round_outcome="answer"}[1d] offset 1h))
      - record: roundtrace:declines:usual_rate
        expr: |
          (
            sum by (service_name, gen_ai_agent_name) (last_over_time(roundtrace_declines_in_text_total[1d] offset 1h))
            or 0 * roundtrace:answers:before
          ) / (roundtrace:answers:before >= scalar(roundtrace:threshold:least_rounds))
      - record: roundtrace:cost:sum1h
        expr: |
          sum by (service_name, gen_ai_agent_name) (
            (last_over_time(roundtrace_cost_total[1h]) - last_over_time(roundtrace_cost_total[1d] offset 1h) >= 0)
            or last_over_time(roundtrace_cost_total[1h])
          )

      - alert: SpendHigh
        expr: sum by (service_name) (roundtrace:cost:sum1h) > scalar(roundtrace:threshold:usd_an_hour)
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: A service's agents are spending fast
          description: >-
            The agents of {{ $labels.service_name }} spent ${{ $value | printf "%.2f" }} in the last hour.
          runbook: docs/runbook.md#spendhigh

      - alert: RunHanging
        expr: |
          max by (service_name, gen_ai_agent_name) (roundtrace_oldest_run_age_seconds)
          > scalar(roundtrace:threshold:hanging_seconds)
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: An agent's run does not end
          description: >-
            Agent {{ $labels.gen_ai_agent_name }} of {{ $labels.service_name }}:
            a run has been going for {{ $value | humanizeDuration }}.
          runbook: docs/runbook.md#runhanging

      - alert: ModelRefusalRateHigh
        expr: |
          sum by (service_name, gen_ai_agent_name, gen_ai_request_model) (roundtrace:rounds:count10m{roundtrace_round_outcome="refusal"})
          / (
            sum by (service_name, gen_ai_agent_name, gen_ai_request_model) (roundtrace:rounds:count10m)
            >= scalar(roundtrace:threshold:least_rounds)
          ) > scalar(roundtrace:threshold:model_refusal_rate)
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: A model is refusing an agent's requests
          description: >-
            Agent {{ $labels.gen_ai_agent_name }} of {{ $labels.service_name }}:
            {{ $labels.gen_ai_request_model }} refused {{ $value | humanizePercentage }} of its rounds
            in the last ten minutes.
          runbook: docs/runbook.md#modelrefusalratehigh

      - alert: DeclineRateRising
        expr: |
          roundtrace:declines:count10m
          / (
            sum by (service_name, gen_ai_agent_name) (roundtrace:rounds:count10m{roundtrace_round_outcome="answer"})
            >= scalar(roundtrace:threshold:least_rounds)
          )
          > roundtrace:declines:usual_rate + scalar(roundtrace:threshold:decline_rise)
          > clamp_max(2 * roundtrace:declines:usual_rate, 0.9)
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: An agent's answers decline more often than usual
          description: >-
            Agent {{ $labels.gen_ai_agent_name }} of {{ $labels.service_name }}:
            {{ $value | humanizePercentage }} of its answers declined in text in the last ten minutes.
          runbook: docs/runbook.md#declineraterising

      - alert: ToolRefusalRateHigh
        expr: |
          sum by (service_name, gen_ai_agent_name, gen_ai_tool_name) (roundtrace:tool_calls:count10m{roundtrace_tool_outcome="refused"})
          / (
            sum by (service_name, gen_ai_agent_name, gen_ai_tool_name) (roundtrace:tool_calls:count10m)
            >= scalar(roundtrace:threshold:least_tool_calls)
          ) > scalar(roundtrace:threshold:tool_refusal_rate)
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: The guards are refusing calls to a tool
          description: >-
            Agent {{ $labels.gen_ai_agent_name }} of {{ $labels.service_name }}:
            {{ $value | humanizePercentage }} of the calls to {{ $labels.gen_ai_tool_name }} were refused
            in the last ten minutes.
          runbook: docs/runbook.md#toolrefusalratehigh

      - alert: RoundLimitRateHigh
        expr: |
          sum by (service_name, gen_ai_agent_name) (roundtrace:runs:count10m{roundtrace_run_outcome="round_limit"})
          / (
            sum by (service_name, gen_ai_agent_name) (roundtrace:runs:count10m)
            >= scalar(roundtrace:threshold:least_runs)
          ) > scalar(roundtrace:threshold:round_limit_rate)
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: An agent keeps reaching its round limit
          description: >-
            Agent {{ $labels.gen_ai_agent_name }} of {{ $labels.service_name }}:
            {{ $value | humanizePercentage }} of its runs reached max_tool_rounds
            in the last ten minutes.
          runbook: docs/runbook.md#roundlimitratehigh

      - alert: StuckRateHigh
        expr: |
          sum by (service_name, gen_ai_agent_name) (roundtrace:runs:count10m{roundtrace_run_outcome="stuck"})
          / (
            sum by (service_name, gen_ai_agent_name) (roundtrace:runs:count10m)
            >= scalar(roundtrace:threshold:least_runs)
          ) > scalar(roundtrace:threshold:stuck_rate)
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: An agent keeps getting stuck
          description: >-
            Agent {{ $labels.gen_ai_agent_name }} of {{ $labels.service_name }}:
            {{ $value | humanizePercentage }} of its runs were wrapped up as stuck
            in the last ten minutes.
          runbook: docs/runbook.md#stuckratehigh

      - alert: RepeatRateHigh
        expr: |
          sum by (service_name, gen_ai_agent_name) (roundtrace:guard_events:count10m{roundtrace_guard_level="notice"})
          / (
            sum by (service_name, gen_ai_agent_name) (roundtrace:runs:count10m)
            >= scalar(roundtrace:threshold:least_runs)
          ) > scalar(roundtrace:threshold:repeat_rate)
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: An agent is going in circles
          description: >-
            Agent {{ $labels.gen_ai_agent_name }} of {{ $labels.service_name }}:
            {{ $value | printf "%.2f" }} repeat notices a run
            in the last ten minutes.
          runbook: docs/runbook.md#repeatratehigh

      - alert: ProviderErrorRateHigh
        expr: |
          sum by (service_name, gen_ai_agent_name, gen_ai_request_model) (roundtrace:rounds:count10m{roundtrace_round_outcome="error"})
          / (
            sum by (service_name, gen_ai_agent_name, gen_ai_request_model) (roundtrace:rounds:count10m)
            >= scalar(roundtrace:threshold:least_rounds)
          ) > scalar(roundtrace:threshold:provider_error_rate)
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: An agent's model calls are failing
          description: >-
            Agent {{ $labels.gen_ai_agent_name }} of {{ $labels.service_name }}:
            {{ $value | humanizePercentage }} of its rounds on {{ $labels.gen_ai_request_model }} failed
            in the last ten minutes.
          runbook: docs/runbook.md#providererrorratehigh

  # The same alerts for an agent with too little traffic for ten minutes to tell. The counts read
  # more samples and change slowly, so this group runs less often.
  - name: roundtrace quiet agents
    interval: 1m
    rules:
      - record: roundtrace:rounds:count6h
        expr: |
          sum by (service_name, gen_ai_agent_name, gen_ai_request_model, roundtrace_round_outcome) (
            (last_over_time(roundtrace_rounds_total[6h]) - last_over_time(roundtrace_rounds_total[1d] offset 6h) >= 0)
            or last_over_time(roundtrace_rounds_total[6h])
          )
      - record: roundtrace:tool_calls:count6h
        expr: |
          sum by (service_name, gen_ai_agent_name, gen_ai_tool_name, roundtrace_tool_outcome) (
            (last_over_time(roundtrace_tool_calls_total[6h]) - last_over_time(roundtrace_tool_calls_total[1d] offset 6h) >= 0)
            or last_over_time(roundtrace_tool_calls_total[6h])
          )
      - record: roundtrace:runs:count6h
        expr: |
          sum by (service_name, gen_ai_agent_name, roundtrace_run_outcome) (
            (last_over_time(roundtrace_runs_total[6h]) - last_over_time(roundtrace_runs_total[1d] offset 6h) >= 0)
            or last_over_time(roundtrace_runs_total[6h])
          )
      - record: roundtrace:rounds:quiet_rate6h
        expr: |
          (roundtrace:rounds:count6h >= scalar(roundtrace:threshold:quiet_count))
          / ignoring (roundtrace_round_outcome) group_left sum without (roundtrace_round_outcome) (roundtrace:rounds:count6h)
          unless ignoring (roundtrace_round_outcome) (
            sum without (roundtrace_round_outcome) (roundtrace:rounds:count10m) >= scalar(roundtrace:threshold:least_rounds)
          )
      - record: roundtrace:tool_calls:quiet_rate6h
        expr: |
          (roundtrace:tool_calls:count6h >= scalar(roundtrace:threshold:quiet_count))
          / ignoring (roundtrace_tool_outcome) group_left sum without (roundtrace_tool_outcome) (roundtrace:tool_calls:count6h)
          unless ignoring (roundtrace_tool_outcome) (
            sum without (roundtrace_tool_outcome) (roundtrace:tool_calls:count10m) >= scalar(roundtrace:threshold:least_tool_calls)
          )
      - record: roundtrace:runs:quiet_rate6h
        expr: |
          (roundtrace:runs:count6h >= scalar(roundtrace:threshold:quiet_count))
          / ignoring (roundtrace_run_outcome) group_left sum without (roundtrace_run_outcome) (roundtrace:runs:count6h)
          unless ignoring (roundtrace_run_outcome) (
            sum without (roundtrace_run_outcome) (roundtrace:runs:count10m) >= scalar(roundtrace:threshold:least_runs)
          )

      - alert: ModelRefusalRateHigh
        expr: roundtrace:rounds:quiet_rate6h{roundtrace_round_outcome="refusal"} > scalar(roundtrace:threshold:quiet_rate)
        for: 1m
        labels:
          severity: critical
          window: 6h
        annotations:
          summary: A model is refusing a quiet agent's requests
          description: >-
            Agent {{ $labels.gen_ai_agent_name }} of {{ $labels.service_name }}:
            {{ $labels.gen_ai_request_model }} refused {{ $value | humanizePercentage }} of its rounds
            in the last six hours.
          runbook: docs/runbook.md#modelrefusalratehigh

      - alert: ProviderErrorRateHigh
        expr: roundtrace:rounds:quiet_rate6h{roundtrace_round_outcome="error"} > scalar(roundtrace:threshold:quiet_rate)
        for: 1m
        labels:
          severity: critical
          window: 6h
        annotations:
          summary: A quiet agent's model calls are failing
          description: >-
            Agent {{ $labels.gen_ai_agent_name }} of {{ $labels.service_name }}:
            {{ $value | humanizePercentage }} of its rounds on {{ $labels.gen_ai_request_model }} failed
            in the last six hours.
          runbook: docs/runbook.md#providererrorratehigh

      - alert: ToolRefusalRateHigh
        expr: roundtrace:tool_calls:quiet_rate6h{roundtrace_tool_outcome="refused"} > scalar(roundtrace:threshold:quiet_rate)
        for: 1m
        labels:
          severity: critical
          window: 6h
        annotations:
          summary: The guards are refusing a quiet agent's calls to a tool
          description: >-
            Agent {{ $labels.gen_ai_agent_name }} of {{ $labels.service_name }}:
            {{ $value | humanizePercentage }} of the calls to {{ $labels.gen_ai_tool_name }} were refused
            in the last six hours.
          runbook: docs/runbook.md#toolrefusalratehigh

      - alert: RoundLimitRateHigh
        expr: roundtrace:runs:quiet_rate6h{roundtrace_run_outcome="round_limit"} > scalar(roundtrace:threshold:quiet_rate)
        for: 1m
        labels:
          severity: warning
          window: 6h
        annotations:
          summary: A quiet agent keeps reaching its round limit
          description: >-
            Agent {{ $labels.gen_ai_agent_name }} of {{ $labels.service_name }}:
            {{ $value | humanizePercentage }} of its runs reached max_tool_rounds
            in the last six hours.
          runbook: docs/runbook.md#roundlimitratehigh

      - alert: StuckRateHigh
        expr: roundtrace:runs:quiet_rate6h{roundtrace_run_outcome="stuck"} > scalar(roundtrace:threshold:quiet_rate)
        for: 1m
        labels:
          severity: warning
          window: 6h
        annotations:
          summary: A quiet agent keeps getting stuck
          description: >-
            Agent {{ $labels.gen_ai_agent_name }} of {{ $labels.service_name }}:
            {{ $value | humanizePercentage }} of its runs were wrapped up as stuck
            in the last six hours.
          runbook: docs/runbook.md#stuckratehigh
