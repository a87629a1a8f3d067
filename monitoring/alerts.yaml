# Alert rules for the metrics of `outlast dashboard`. `promtool test rules alerts.test.yaml` tests them.
groups:
  - name: outlast
    rules:
      - alert: OutlastJobFailed
        expr: outlast_job_state{state="failed"} == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job_name }} has failed. See `outlast status`, then resume or cancel it."

      - alert: OutlastJobUnattended
        expr: outlast_job_unattended == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job_name }} holds machines with no controller. `outlast resume` takes over."

      - alert: OutlastJobNotRecovering
        expr: outlast_job_state{state="recovering"} == 1
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job_name }} has been recovering for 15 minutes. See `outlast events`."

      - alert: OutlastJobKeepsCrashing
        expr: sum by (job_name, directory) (increase(outlast_job_interruptions_total{blame="application"}[1h])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} has failed by itself three times in an hour. See `outlast logs`."

      - alert: OutlastWorkUnprotected
        expr: outlast_job_unprotected_work_seconds > 6 * 3600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} has run for six hours with no protected checkpoint."

      # Waiting in a queue, or suspended, is no fault of the job or of its machines.
      - alert: OutlastGoodputLow
        expr: >
          sum by (job_name, directory) (delta(outlast_job_time_seconds{activity=~"lost_work|recovering|restoring|starting|saving"}[6h]))
          > 0.25 * 6 * 3600
          and on (job_name, directory) outlast_job_state{state=~"running|recovering|starting"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} spent over a quarter of six hours on saves and restarts. See `outlast report`."

      - alert: OutlastNodeKeepsFailing
        expr: sum by (pool, node) (increase(outlast_node_losses_total[1d])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has been lost three times in a day."

      - alert: OutlastJournalUnreadable
        expr: outlast_unreadable_jobs > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A job directory cannot be read, so nothing watches that job. `outlast list` says why."

      - alert: OutlastMetricsStale
        expr: time() - outlast_export_timestamp_seconds > 600 or absent(outlast_export_timestamp_seconds)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "outlast's metrics are missing or old. Is `outlast dashboard` running?"
