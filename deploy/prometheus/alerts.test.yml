# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a host that cannot be scraped is down, and other jobs are ignored
    interval: 1m
    input_series:
      - {series: 'up{job="phonoprint", instance="a"}', values: 1x5 0x10}
      - {series: 'up{job="phonoprint", instance="b"}', values: 1x15}
      - {series: 'up{job="node", instance="a"}', values: 0x15}
    alert_rule_test:
      - {eval_time: 7m, alertname: PhonoprintDown}
      - eval_time: 9m
        alertname: PhonoprintDown
        exp_alerts:
          - exp_labels: {job: phonoprint, instance: a, severity: critical}
            exp_annotations:
              summary: a cannot be scraped
              runbook: docs/monitoring.md#phonoprintdown

  - name: a deployment that leaves service discovery is down, and a replaced pod is not
    interval: 1m
    input_series:
      - {series: 'up{job="phonoprint", instance="a"}', values: 1x5 stale}
      - {series: 'up{job="phonoprint-b", instance="old"}', values: 1x5 stale}
      - {series: 'up{job="phonoprint-b", instance="new"}', values: _x5 1x10}
    alert_rule_test:
      - eval_time: 9m
        alertname: PhonoprintDown
        exp_alerts:
          - exp_labels: {job: phonoprint, severity: critical}
            exp_annotations:
              summary: phonoprint cannot be scraped
              runbook: docs/monitoring.md#phonoprintdown

  - name: a host may take a few minutes to start, but no longer
    interval: 1m
    input_series:
      - {series: 'phonoprint_ready{job="p", instance="starting"}', values: 0x3 1x10}
      - {series: 'phonoprint_ready{job="p", instance="unready"}', values: 0x14}
    alert_rule_test:
      - {eval_time: 3m, alertname: PhonoprintNotReady}
      - eval_time: 6m
        alertname: PhonoprintNotReady
        exp_alerts:
          - exp_labels: {job: p, instance: unready, severity: critical}
            exp_annotations:
              summary: A worker on unready is not ready
              runbook: docs/monitoring.md#phonoprintnotready

  - name: sustained lag is a stall, and a burst is not
    interval: 1m
    input_series:
      - {series: 'phonoprint_partition_lag_seconds{job="p", queue="q0"}', values: 0 0 15 0 0 0}
      - {series: 'phonoprint_partition_lag_seconds{job="p", queue="q1"}', values: 0 0 30+60x3}
    alert_rule_test:
      - {eval_time: 2m, alertname: PhonoprintPartitionStalled}
      - eval_time: 3m
        alertname: PhonoprintPartitionStalled
        exp_alerts:
          - exp_labels: {job: p, queue: q1, severity: critical}
            exp_annotations:
              summary: q1 is 1m 30s behind
              runbook: docs/monitoring.md#phonoprintpartitionstalled

  - name: a partition is unowned when no host consumes it, and not when it moves
    interval: 1m
    input_series:
      - {series: 'phonoprint_queue_messages{job="p", instance="a", role="phones", queue="q0"}', values: 0x9}
      - {series: 'phonoprint_queue_messages{job="p", instance="a", role="fusion", queue="q1"}', values: 7x9}
      - {series: 'phonoprint_queue_messages{job="p", instance="b", role="fusion", queue="q1"}', values: 7x9}
      - {series: 'phonoprint_queue_messages{job="p", instance="a", role="results", queue="r"}', values: 7x9}
      - {series: 'phonoprint_partition_lag_seconds{job="p", instance="a", queue="q0"}', values: 0 0 stale}
      - {series: 'phonoprint_partition_lag_seconds{job="p", instance="b", queue="q0"}', values: _x3 0x6}
      - {series: 'phonoprint_partition_lag_seconds{job="p", instance="a", queue="q1"}', values: 0 0 stale}
    alert_rule_test:
      - {eval_time: 3m, alertname: PhonoprintPartitionUnowned}
      - eval_time: 5m
        alertname: PhonoprintPartitionUnowned
        exp_alerts:
          - exp_labels: {job: p, queue: q1, severity: critical}
            exp_annotations:
              summary: No worker consumes q1, where 7 messages wait
              runbook: docs/monitoring.md#phonoprintpartitionunowned

  - name: unread results and an unread router queue are reported
    interval: 1m
    input_series:
      - {series: 'phonoprint_queue_messages{job="p", role="results", queue="decisions"}', values: 20000x9}
      - {series: 'phonoprint_queue_messages{job="p", role="results", queue="alerts"}', values: 50x9}
      - {series: 'phonoprint_queue_messages{job="p", role="router", queue="router"}', values: 3x9}
      - {series: 'phonoprint_queue_messages{job="p", role="control", queue="control"}', values: 3 3 0x7}
    alert_rule_test:
      - eval_time: 6m
        alertname: PhonoprintQueueNotRead
        exp_alerts:
          - exp_labels: {job: p, queue: decisions, severity: warning}
            exp_annotations:
              summary: 20000 messages wait in decisions
              runbook: docs/monitoring.md#phonoprintqueuenotread
          - exp_labels: {job: p, queue: router, severity: warning}
            exp_annotations:
              summary: 3 messages wait in router
              runbook: docs/monitoring.md#phonoprintqueuenotread

  - name: three restarts are reported, and two are not
    interval: 1m
    input_series:
      - {series: 'phonoprint_restarts_total{job="p", instance="a", role="phones"}', values: 0x12 1 2 3}
      - {series: 'phonoprint_restarts_total{job="p", instance="a", role="fusion"}', values: 0x12 1 2 2}
    alert_rule_test:
      - eval_time: 15m
        alertname: PhonoprintWorkersRestarting
        exp_alerts:
          - exp_labels: {job: p, instance: a, role: phones, severity: warning}
            exp_annotations:
              summary: phones workers on a are restarting repeatedly
              runbook: docs/monitoring.md#phonoprintworkersrestarting

  - name: a recognizer that stops is silent, unlike one never used or a call center that closes
    interval: 1m
    input_series:
      - {series: 'phonoprint_messages_total{job="p", role="phones"}', values: 0+200x30}
      - {series: 'phonoprint_stream_chunks_total{job="p", stream="en"}', values: 0+100x30}
      - {series: 'phonoprint_stream_chunks_total{job="p", stream="cs"}', values: 0+100x10 1000x19}
      - {series: 'phonoprint_stream_chunks_total{job="p", stream="other"}', values: 0+1x10 10x19}
      - {series: 'phonoprint_stream_chunks_total{job="p", stream="zh"}', values: 0x30}
      - {series: 'phonoprint_messages_total{job="closed", role="phones"}', values: 0+200x10 2000x19}
      - {series: 'phonoprint_stream_chunks_total{job="closed", stream="en"}', values: 0+100x10 1000x19}
    alert_rule_test:
      - {eval_time: 15m, alertname: PhonoprintRecognizerSilent}
      - eval_time: 22m
        alertname: PhonoprintRecognizerSilent
        exp_alerts:
          - exp_labels: {job: p, stream: cs, severity: warning}
            exp_annotations:
              summary: Calls continue, but stream cs sends nothing
              runbook: docs/monitoring.md#phonoprintrecognizersilent

  - name: rejects are reported when they rise, and not at a low rate
    interval: 1m
    input_series:
      - {series: 'phonoprint_messages_total{job="p", role="phones"}', values: 0+10000x40}
      - {series: 'phonoprint_rejects_total{job="p", role="phones"}', values: 0+2x20 140+100x19}
      - {series: 'phonoprint_messages_total{job="low-traffic", role="phones"}', values: 0+10x40}
      - {series: 'phonoprint_rejects_total{job="low-traffic", role="phones"}', values: 0x25 3x14}
    alert_rule_test:
      - {eval_time: 20m, alertname: PhonoprintRejectsRising}
      - eval_time: 32m
        alertname: PhonoprintRejectsRising
        exp_alerts:
          - exp_labels: {job: p, severity: warning}
            exp_annotations:
              summary: 1000 messages were rejected in 10 minutes
              runbook: docs/monitoring.md#phonoprintrejectsrising

  - name: a stream drifts when most calls do, and not for a minority or a small sample
    interval: 1m
    input_series:
      - {series: 'phonoprint_stream_drift_bucket{job="p", stream="en", le="0.01"}', values: 0+7x60}
      - {series: 'phonoprint_stream_drift_bucket{job="p", stream="en", le="0.2"}', values: 0+7x60}
      - {series: 'phonoprint_stream_drift_bucket{job="p", stream="en", le="+Inf"}', values: 0+10x60}
      - {series: 'phonoprint_stream_drift_count{job="p", stream="en"}', values: 0+10x60}
      - {series: 'phonoprint_stream_drift_bucket{job="p", stream="cs", le="0.01"}', values: 0+10x10 100x49}
      - {series: 'phonoprint_stream_drift_bucket{job="p", stream="cs", le="0.2"}', values: 0+10x10 100x49}
      - {series: 'phonoprint_stream_drift_bucket{job="p", stream="cs", le="+Inf"}', values: 0+10x60}
      - {series: 'phonoprint_stream_drift_count{job="p", stream="cs"}', values: 0+10x60}
      - {series: 'phonoprint_stream_drift_bucket{job="p", stream="zh", le="0.2"}', values: 0x60}
      - {series: 'phonoprint_stream_drift_bucket{job="p", stream="zh", le="+Inf"}', values: 0+0.2x60}
      - {series: 'phonoprint_stream_drift_count{job="p", stream="zh"}', values: 0+0.2x60}
    alert_rule_test:
      - {eval_time: 20m, alertname: PhonoprintInputDrift}
      - eval_time: 45m
        alertname: PhonoprintInputDrift
        exp_alerts:
          - exp_labels: {job: p, stream: cs, severity: warning}
            exp_annotations:
              summary: Stream cs has drifted from the model's background
              runbook: docs/monitoring.md#phonoprintinputdrift

  - name: the accept ratio may shift in either direction, but sampling noise is not a shift
    interval: 1m
    input_series:
      - {series: 'phonoprint_decisions_total{job="fell", outcome="accept"}', values: 0+8x300 2405+5x59}
      - {series: 'phonoprint_decisions_total{job="fell", outcome="reject"}', values: 0+2x300 605+5x59}
      - {series: 'phonoprint_decisions_total{job="rose", outcome="accept"}', values: 0+8x300 2410+10x59}
      - {series: 'phonoprint_decisions_total{job="rose", outcome="reject"}', values: 0+2x300 600x59}
      - {series: 'phonoprint_decisions_total{job="few", outcome="accept"}', values: 0+0.8x300 240.6+0.6x59}
      - {series: 'phonoprint_decisions_total{job="few", outcome="reject"}', values: 0+0.2x300 60.4+0.4x59}
      - {series: 'phonoprint_decisions_total{job="huge", outcome="accept"}', values: 0+800x300 240780+780x59}
      - {series: 'phonoprint_decisions_total{job="huge", outcome="reject"}', values: 0+200x300 60220+220x59}
    alert_rule_test:
      - {eval_time: 300m, alertname: PhonoprintAcceptRatioShift}
      - eval_time: 345m
        alertname: PhonoprintAcceptRatioShift
        exp_alerts:
          - exp_labels: {job: fell, severity: warning}
            exp_annotations:
              summary: The accept ratio has moved to 50%
              runbook: docs/monitoring.md#phonoprintacceptratioshift
          - exp_labels: {job: rose, severity: warning}
            exp_annotations:
              summary: The accept ratio has moved to 100%
              runbook: docs/monitoring.md#phonoprintacceptratioshift

  - name: calls that the service fails to decide are reported, and unenrolled callers are not
    interval: 1m
    input_series:
      - {series: 'phonoprint_decisions_total{job="p", outcome="accept"}', values: 0+49x20}
      - {series: 'phonoprint_decisions_total{job="p", outcome="not_enrolled"}', values: 0+30x20}
      - {series: 'phonoprint_decisions_total{job="p", outcome="timed_out"}', values: 0+1x20}
      - {series: 'phonoprint_decisions_total{job="p", outcome="overloaded"}', values: 0+20x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: PhonoprintCallsUndecided
        exp_alerts:
          - exp_labels: {job: p, outcome: overloaded, severity: warning}
            exp_annotations:
              summary: 20% of calls end as overloaded
              runbook: docs/monitoring.md#phonoprintcallsundecided
