# Each alert has a section in docs/monitoring.md. One Prometheus job is one deployment.
groups:
  - name: phonoprint-service
    rules:
      - alert: PhonoprintDown
        # Service discovery removes a stopped host together with its `up` series.
        expr: |
          up{job=~"phonoprint.*"} == 0
          or (max by (job) (max_over_time(up{job=~"phonoprint.*"}[1d])) unless on (job) up)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ or $labels.instance $labels.job }} cannot be scraped"
          runbook: docs/monitoring.md#phonoprintdown

      - alert: PhonoprintNotReady
        expr: phonoprint_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A worker on {{ $labels.instance }} is not ready"
          runbook: docs/monitoring.md#phonoprintnotready

      - alert: PhonoprintPartitionStalled
        expr: max by (job, queue) (phonoprint_partition_lag_seconds) > 10
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.queue }} is {{ $value | humanizeDuration }} behind"
          runbook: docs/monitoring.md#phonoprintpartitionstalled

      - alert: PhonoprintPartitionUnowned
        expr: |
          max by (job, queue) (phonoprint_queue_messages{role=~"phones|fusion|bridge"})
          unless on (job, queue) phonoprint_partition_lag_seconds
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No worker consumes {{ $labels.queue }}, where {{ $value }} messages wait"
          runbook: docs/monitoring.md#phonoprintpartitionunowned

      - alert: PhonoprintQueueNotRead
        # The router's and the control worker's queues are normally empty; results come in bursts.
        expr: |
          max by (job, queue) (phonoprint_queue_messages{role=~"router|control"}) > 0
          or max by (job, queue) (phonoprint_queue_messages{role="results"}) > 10000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} messages wait in {{ $labels.queue }}"
          runbook: docs/monitoring.md#phonoprintqueuenotread

      - alert: PhonoprintWorkersRestarting
        expr: sum by (job, instance, role) (increase(phonoprint_restarts_total[15m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.role }} workers on {{ $labels.instance }} are restarting repeatedly"
          runbook: docs/monitoring.md#phonoprintworkersrestarting

  - name: phonoprint-input
    rules:
      - alert: PhonoprintRecognizerSilent
        # A language that the model has and the deployment never sends is not a fault.
        expr: |
          sum by (job, stream) (rate(phonoprint_stream_chunks_total{stream!="other"}[5m])) == 0
          and sum by (job, stream) (increase(phonoprint_stream_chunks_total[1d])) > 0
          and on (job) sum by (job) (increase(phonoprint_messages_total{role="phones"}[5m])) > 100
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Calls continue, but stream {{ $labels.stream }} sends nothing"
          runbook: docs/monitoring.md#phonoprintrecognizersilent

      - alert: PhonoprintNoInput
        # Call centers close, so this fires only at a time of week that had calls a week ago.
        expr: |
          sum by (job) (rate(phonoprint_messages_total{role="phones"}[15m])) == 0
          and sum by (job) (increase(phonoprint_sessions_closed_total[15m] offset 1w)) >= 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No input has arrived, at a time that had calls last week"
          runbook: docs/monitoring.md#phonoprintnoinput

      - alert: PhonoprintRejectsRising
        # A call is hundreds of messages, and one lost chunk can make a stream incomplete.
        expr: |
          sum by (job) (increase(phonoprint_rejects_total[10m])) >= 10
          and sum by (job) (rate(phonoprint_rejects_total[10m]))
            > 0.001 * sum by (job) (rate(phonoprint_messages_total{role="phones"}[10m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | printf "%.0f" }} messages were rejected in 10 minutes'
          runbook: docs/monitoring.md#phonoprintrejectsrising

      - alert: PhonoprintInputDrift
        expr: |
          histogram_quantile(
            0.5, sum by (job, stream, le) (rate(phonoprint_stream_drift_bucket[30m]))
          ) > 0.05
          and sum by (job, stream) (increase(phonoprint_stream_drift_count[30m])) >= 30
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Stream {{ $labels.stream }} has drifted from the model's background"
          runbook: docs/monitoring.md#phonoprintinputdrift

  - name: phonoprint-decisions
    rules:
      - record: job:phonoprint_judged:increase30m
        expr: sum by (job) (increase(phonoprint_decisions_total{outcome=~"accept|reject"}[30m]))

      - record: job:phonoprint_accepts:ratio30m
        expr: |
          sum by (job) (increase(phonoprint_decisions_total{outcome="accept"}[30m]))
          / job:phonoprint_judged:increase30m

      # The day that ended an hour ago, if it had at least 200 accepts and rejects.
      - record: job:phonoprint_accepts:ratio1d
        expr: |
          sum by (job) (increase(phonoprint_decisions_total{outcome="accept"}[1d] offset 1h))
          / (
            sum by (job) (
              increase(phonoprint_decisions_total{outcome=~"accept|reject"}[1d] offset 1h)
            ) >= 200
          )

      - alert: PhonoprintAcceptRatioShift
        # Over 5 points, and over 4 standard errors, so that a small sample does not fire it.
        expr: |
          job:phonoprint_accepts:ratio30m
          and abs(job:phonoprint_accepts:ratio30m - job:phonoprint_accepts:ratio1d) > 0.05
          and abs(job:phonoprint_accepts:ratio30m - job:phonoprint_accepts:ratio1d)
            > 4 * sqrt(
              clamp_min(job:phonoprint_accepts:ratio1d * (1 - job:phonoprint_accepts:ratio1d), 0.05)
              / job:phonoprint_judged:increase30m
            )
          and job:phonoprint_judged:increase30m >= 20
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The accept ratio has moved to {{ $value | humanizePercentage }}"
          runbook: docs/monitoring.md#phonoprintacceptratioshift

      - alert: PhonoprintCallsUndecided
        expr: |
          (
            sum by (job, outcome) (increase(
              phonoprint_decisions_total{outcome=~"failed|overloaded|timed_out|phone_set_mismatch"}[10m]
            )) >= 5
          ) / on (job) group_left sum by (job) (increase(phonoprint_decisions_total[10m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls end as {{ $labels.outcome }}"
          runbook: docs/monitoring.md#phonoprintcallsundecided

  - name: phonoprint-calibration
    rules:
      - alert: PhonoprintNotCalibrated
        # A deployment with no customers only scores words.
        expr: |
          max by (job, cause) (phonoprint_calibrated) == 0
          and on (job) phonoprint_customers{state="enrolled"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            Nobody is accepted ({{ $labels.cause }});
            {{ with printf "max(phonoprint_customers{job=%q, state='needed'})" $labels.job | query }}{{ . | first | value }}{{ end }}
            more customers are needed to adapt
          runbook: docs/monitoring.md#phonoprintnotcalibrated

      - alert: PhonoprintFalseAcceptRateHigh
        # The measurement has few trials, so it must be twice the promised rate.
        expr: |
          max by (job) (phonoprint_false_accept_rate{source="live"})
            > 2 * max by (job) (phonoprint_false_accept_rate{source="promised"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of live impostor trials pass the threshold"
          runbook: docs/monitoring.md#phonoprintfalseacceptratehigh

      - alert: PhonoprintAdaptationFailing
        expr: |
          sum by (job) (increase(phonoprint_adaptations_total{outcome=~"failed|fallback"}[1h])) > 0
          unless sum by (job) (increase(phonoprint_adaptations_total{outcome="activated"}[1h])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The model could not be adapted to the enrolled customers
          runbook: docs/monitoring.md#phonoprintadaptationfailing

      - alert: PhonoprintMonitorMissing
        expr: max by (job) (phonoprint_partitions) unless on (job) phonoprint_calibrated
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No monitor is checking live calls or applying deletions to models
          runbook: docs/monitoring.md#phonoprintmonitormissing
