# Scrape the `monitor` address as the job "pehchan". The limits suit about 100 lines.
groups:
  - name: pehchan
    rules:
      - alert: PehchanDown
        expr: up{job="pehchan"} == 0
        for: 1m
        labels: { severity: page }
        annotations: { summary: "The server does not answer." }
      - alert: PehchanNotReady
        expr: pehchan_ready == 0
        for: 2m
        labels: { severity: page }
        annotations: { summary: "No call can be served. /readyz says why." }
      - alert: PehchanDatabaseDown
        expr: pehchan_database_up == 0
        for: 30s
        labels: { severity: page }
        annotations: { summary: "No decision can be stored, so every caller hears that we are unsure." }
      - alert: PehchanEdgeDown
        expr: pehchan_edge_up == 0
        for: 30s
        labels: { severity: page }
        annotations: { summary: "Kamailio does not answer." }
      - alert: PehchanNotRegistered
        expr: pehchan_registered == 0
        for: 2m
        labels: { severity: page }
        annotations: { summary: "The PBX has not accepted register_as." }
      - alert: PehchanDiskFull
        expr: pehchan_disk_ok == 0
        for: 1m
        labels: { severity: page }
        annotations: { summary: "The data folder has under 200 MB free." }
      - alert: PehchanSaturated
        expr: avg_over_time(pehchan_saturated[10m]) > 0.1
        labels: { severity: ticket }
        annotations: { summary: "Calls are being refused for want of processor time." }
      - alert: PehchanNearlyFull
        expr: pehchan_calls_in_progress > 0.9 * pehchan_lines
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "Nine lines in ten are busy." }
      - alert: PehchanCacheDown
        expr: pehchan_cache_up == 0
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "Models are being rebuilt for every call." }
      - alert: PehchanClockNotCredible
        expr: pehchan_clock_credible == 0
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "Purging has stopped until the clock is mended or confirmed." }
      - alert: PehchanLogDropped
        expr: delta(pehchan_log_lines_dropped[10m]) > 0
        labels: { severity: ticket }
        annotations: { summary: "The reader of the log has stalled or gone." }
      - alert: PehchanWebhooksDelayed
        expr: pehchan_webhook_oldest_seconds > 600
        labels: { severity: ticket }
        annotations: { summary: "A webhook event has been undelivered for ten minutes." }
      - alert: PehchanTransfersFail
        expr: increase(pehchan_failed_transfers_total[10m]) > 3
        labels: { severity: page }
        annotations: { summary: "Callers are not reaching the desk." }
      - alert: PehchanManyLocks
        expr: increase(pehchan_locks_total[1h]) > 10
        labels: { severity: ticket }
        annotations: { summary: "Many IDs were locked in an hour, which may be an attack." }
      - alert: PehchanFlaggedCalls
        expr: increase(pehchan_flags_total[1h]) > 5 + 0.03 * sum without (outcome, reason) (increase(pehchan_calls_total[1h]))
        labels: { severity: ticket }
        annotations: { summary: "More calls are flagged than honest callers explain." }
