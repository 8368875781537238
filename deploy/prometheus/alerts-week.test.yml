# A separate file, because a week is slow to evaluate minute by minute.
rule_files: [alerts.yml]
evaluation_interval: 15m

tests:
  - name: no input is reported only at a time that had calls a week ago
    interval: 5m
    input_series:
      - {series: 'phonoprint_sessions_closed_total{job="p", ending="hang_up"}', values: 0+50x12 600x12}
      - {series: 'phonoprint_messages_total{job="p", role="phones"}', values: _x2010 9000x30}
    alert_rule_test:
      - eval_time: 1w45m
        alertname: PhonoprintNoInput
        exp_alerts:
          - exp_labels: {job: p, severity: warning}
            exp_annotations:
              summary: No input has arrived, at a time that had calls last week
              runbook: docs/monitoring.md#phonoprintnoinput
      - {eval_time: 1w90m, alertname: PhonoprintNoInput}
