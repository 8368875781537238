# promtool test rules alerts-calibration.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: an uncalibrated deployment alerts, unless it has no customers or adapts in time
    interval: 1m
    input_series:
      - {series: 'phonoprint_calibrated{job="p", cause="too_few_customers"}', values: 0x10}
      - {series: 'phonoprint_customers{job="p", state="enrolled"}', values: 4x10}
      - {series: 'phonoprint_customers{job="p", state="needed"}', values: 11x10}
      - {series: 'phonoprint_calibrated{job="words", cause="too_few_customers"}', values: 0x10}
      - {series: 'phonoprint_customers{job="words", state="enrolled"}', values: 0x10}
      - {series: 'phonoprint_calibrated{job="adapts", cause="enrollment_check"}', values: 0x2 stale}
      - {series: 'phonoprint_calibrated{job="adapts", cause="none"}', values: _x3 1x7}
      - {series: 'phonoprint_customers{job="adapts", state="enrolled"}', values: 20x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: PhonoprintNotCalibrated}
      - eval_time: 6m
        alertname: PhonoprintNotCalibrated
        exp_alerts:
          - exp_labels: {job: p, cause: too_few_customers, severity: critical}
            exp_annotations:
              summary: Nobody is accepted (too_few_customers); 11 more customers are needed to adapt
              runbook: docs/monitoring.md#phonoprintnotcalibrated

  - name: a live rate alerts at over twice the promised one
    interval: 1m
    input_series:
      - {series: 'phonoprint_false_accept_rate{job="p", source="promised"}', values: 0.01x50}
      - {series: 'phonoprint_false_accept_rate{job="p", source="live"}', values: 0.015x20 0.05x30}
    alert_rule_test:
      - {eval_time: 20m, alertname: PhonoprintFalseAcceptRateHigh}
      - eval_time: 40m
        alertname: PhonoprintFalseAcceptRateHigh
        exp_alerts:
          - exp_labels: {job: p, severity: warning}
            exp_annotations:
              summary: 5% of live impostor trials pass the threshold
              runbook: docs/monitoring.md#phonoprintfalseacceptratehigh

  - name: a failed adaptation alerts until one succeeds
    interval: 1m
    input_series:
      - {series: 'phonoprint_adaptations_total{job="p", outcome="failed"}', values: 0x2 1x30}
      - {series: 'phonoprint_adaptations_total{job="p", outcome="activated"}', values: 0x20 1x12}
    alert_rule_test:
      - eval_time: 15m
        alertname: PhonoprintAdaptationFailing
        exp_alerts:
          - exp_labels: {job: p, severity: warning}
            exp_annotations:
              summary: The model could not be adapted to the enrolled customers
              runbook: docs/monitoring.md#phonoprintadaptationfailing
      - {eval_time: 25m, alertname: PhonoprintAdaptationFailing}

  - name: one active monitor is enough for all hosts
    interval: 1m
    input_series:
      - {series: 'phonoprint_partitions{job="p", instance="a"}', values: 8x40}
      - {series: 'phonoprint_partitions{job="p", instance="b"}', values: 8x40}
      - {series: 'phonoprint_calibrated{job="p", instance="a", cause="none"}', values: 1x20 stale}
    alert_rule_test:
      - {eval_time: 20m, alertname: PhonoprintMonitorMissing}
      - eval_time: 38m
        alertname: PhonoprintMonitorMissing
        exp_alerts:
          - exp_labels: {job: p, severity: warning}
            exp_annotations:
              summary: No monitor is checking live calls or applying deletions to models
              runbook: docs/monitoring.md#phonoprintmonitormissing
