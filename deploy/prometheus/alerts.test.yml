rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: pehchan_failed_transfers_total, values: 0x10 1+1x10 }
      - { series: pehchan_ready, values: 1x10 0x10 }
    alert_rule_test:
      - { eval_time: 10m, alertname: PehchanTransfersFail, exp_alerts: [] }
      - { eval_time: 10m, alertname: PehchanNotReady, exp_alerts: [] }
      - eval_time: 18m
        alertname: PehchanTransfersFail
        exp_alerts:
          - exp_labels: { severity: page }
            exp_annotations: { summary: Callers are not reaching the desk. }
      - eval_time: 18m
        alertname: PehchanNotReady
        exp_alerts:
          - exp_labels: { severity: page }
            exp_annotations: { summary: No call can be served. /readyz says why. }
