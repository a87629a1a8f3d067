# A case with no exp_alerts expects silence.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a failure, until it is resumed
    interval: 1m
    input_series:
      - series: 'outlast_job_state{job_name="llm",directory="/d",state="failed"}'
        values: 0x4 1x9 0x9
    alert_rule_test:
      - {alertname: OutlastJobFailed, eval_time: 4m}
      - {alertname: OutlastJobFailed, eval_time: 16m}
      - alertname: OutlastJobFailed
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, state: failed, job_name: llm, directory: /d}
            exp_annotations:
              summary: "llm has failed. See `outlast status`, then resume or cancel it."

  - name: a controller that stays away, but not one that is replaced
    interval: 1m
    input_series:
      - series: 'outlast_job_unattended{job_name="llm",directory="/d"}'
        values: 1x5 0x4 1x20
    alert_rule_test:
      - {alertname: OutlastJobUnattended, eval_time: 5m}
      - {alertname: OutlastJobUnattended, eval_time: 20m}
      - alertname: OutlastJobUnattended
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: critical, job_name: llm, directory: /d}
            exp_annotations:
              summary: "llm holds machines with no controller. `outlast resume` takes over."

  - name: a long recovery, but not a short one
    interval: 1m
    input_series:
      - series: 'outlast_job_state{job_name="llm",directory="/d",state="recovering"}'
        values: 1x10 0x4 1x20
    alert_rule_test:
      - {alertname: OutlastJobNotRecovering, eval_time: 10m}
      - {alertname: OutlastJobNotRecovering, eval_time: 30m}
      - alertname: OutlastJobNotRecovering
        eval_time: 32m
        exp_alerts:
          - exp_labels: {severity: critical, state: recovering, job_name: llm, directory: /d}
            exp_annotations:
              summary: "llm has been recovering for 15 minutes. See `outlast events`."

  - name: three crashes of any kind, but not lost machines
    interval: 1m
    input_series:
      - series: 'outlast_job_interruptions_total{job_name="llm",directory="/d",blame="application",cause="job_error"}'
        values: 0x69 1x9 2x120
      - series: 'outlast_job_interruptions_total{job_name="llm",directory="/d",blame="application",cause="hang"}'
        values: 0x99 1x100
      - series: 'outlast_job_interruptions_total{job_name="other",directory="/e",blame="infrastructure",cause="node_loss"}'
        values: 0+1x200
    alert_rule_test:
      - {alertname: OutlastJobKeepsCrashing, eval_time: 95m}
      - {alertname: OutlastJobKeepsCrashing, eval_time: 190m}
      - alertname: OutlastJobKeepsCrashing
        eval_time: 101m
        exp_alerts:
          - exp_labels: {severity: warning, job_name: llm, directory: /d}
            exp_annotations:
              summary: "llm has failed by itself three times in an hour. See `outlast logs`."

  - name: six hours at risk
    interval: 1m
    input_series:
      - series: 'outlast_job_unprotected_work_seconds{job_name="llm",directory="/d"}'
        values: 0+60x370 0+60x10
    alert_rule_test:
      - {alertname: OutlastWorkUnprotected, eval_time: 360m}
      - {alertname: OutlastWorkUnprotected, eval_time: 375m}
      - alertname: OutlastWorkUnprotected
        eval_time: 365m
        exp_alerts:
          - exp_labels: {severity: warning, job_name: llm, directory: /d}
            exp_annotations:
              summary: "llm has run for six hours with no protected checkpoint."

  - name: time that is wasted, but not time in a queue
    interval: 1m
    input_series:
      - series: 'outlast_job_time_seconds{job_name="llm",directory="/d",activity="lost_work"}'
        values: 0+12x500
      - series: 'outlast_job_time_seconds{job_name="llm",directory="/d",activity="recovering"}'
        values: 0+8x500
      - series: 'outlast_job_state{job_name="llm",directory="/d",state="running"}'
        values: 1x450 0x50
      - series: 'outlast_job_time_seconds{job_name="other",directory="/e",activity="queued"}'
        values: 0+50x500
      - series: 'outlast_job_time_seconds{job_name="other",directory="/e",activity="saving"}'
        values: 0+3x500
      - series: 'outlast_job_state{job_name="other",directory="/e",state="running"}'
        values: 1x500
    alert_rule_test:
      - {alertname: OutlastGoodputLow, eval_time: 4h}
      - {alertname: OutlastGoodputLow, eval_time: 460m}
      - alertname: OutlastGoodputLow
        eval_time: 7h
        exp_alerts:
          - exp_labels: {severity: warning, job_name: llm, directory: /d}
            exp_annotations:
              summary: "llm spent over a quarter of six hours on saves and restarts. See `outlast report`."

  - name: one node lost under several jobs
    interval: 1m
    input_series:
      - series: 'outlast_node_losses_total{job_name="llm",directory="/d",pool="slurm",node="n7"}'
        values: 0x99 1x99 2x200
      - series: 'outlast_node_losses_total{job_name="other",directory="/e",pool="slurm",node="n7"}'
        values: 0x299 1x100
      - series: 'outlast_node_losses_total{job_name="other",directory="/e",pool="slurm",node="n8"}'
        values: 0x299 1x100
    alert_rule_test:
      - {alertname: OutlastNodeKeepsFailing, eval_time: 290m}
      - alertname: OutlastNodeKeepsFailing
        eval_time: 310m
        exp_alerts:
          - exp_labels: {severity: warning, pool: slurm, node: n7}
            exp_annotations:
              summary: "n7 has been lost three times in a day."

  - name: a damaged journal
    interval: 1m
    input_series:
      - series: 'outlast_unreadable_jobs'
        values: 0x4 1x20
    alert_rule_test:
      - {alertname: OutlastJournalUnreadable, eval_time: 10m}
      - alertname: OutlastJournalUnreadable
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "A job directory cannot be read, so nothing watches that job. `outlast list` says why."

  - name: a text file that is no longer written
    interval: 1m
    input_series:
      - series: 'outlast_export_timestamp_seconds'
        values: 0+60x20 1200x30
    alert_rule_test:
      - {alertname: OutlastMetricsStale, eval_time: 30m}
      - alertname: OutlastMetricsStale
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "outlast's metrics are missing or old. Is `outlast dashboard` running?"

  - name: an exporter that has gone
    interval: 1m
    input_series:
      - series: 'outlast_export_timestamp_seconds'
        values: 0+60x20 stale
    alert_rule_test:
      - {alertname: OutlastMetricsStale, eval_time: 22m}
      - alertname: OutlastMetricsStale
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "outlast's metrics are missing or old. Is `outlast dashboard` running?"
