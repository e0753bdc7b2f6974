# Without the Prometheus Operator, what is under `spec` is a rule file.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: cdnet
spec:
  groups:
    - name: cdnet
      rules:
        - record: cdnet:silence_seconds
          expr: time() - max by (store, project, target, command) (push_time_seconds{store!=""})
        - record: cdnet:last_end_timestamp_seconds
          expr: max by (store, project, target, command) ({__name__=~"cdnet_last_(success|failure)_timestamp_seconds"})

        # The alert waits for half an hour of silence, so that a retry has time to report.
        # A run that refuses its label sheet may have no project yet. Any later success with the same
        # store and target clears its alert.
        - alert: CdnetRunFailed
          expr: |
            cdnet_last_failure_timestamp_seconds
              and on (store, project, target, command) cdnet:silence_seconds > 1800
              unless on (store, project, target, command) (
                cdnet_last_failure_timestamp_seconds
                  < on (store, project, target, command) cdnet_last_success_timestamp_seconds
                or cdnet_last_failure_timestamp_seconds{project=""}
                  < on (store, target, command) group_left () max by (store, target, command) (cdnet_last_success_timestamp_seconds)
              )
          labels: {severity: warning}
          annotations:
            summary: "cdnet {{ $labels.command }} failed on {{ $labels.store }}."
            description: "`cdnet runs` gives the reason. If the run is not listed, see the log of its cohort task."

        - alert: CdnetRunStalled
          expr: |
            cdnet_last_start_timestamp_seconds
              and on (store, project, target, command) cdnet:silence_seconds > 6 * 3600
              unless on (store, project, target, command)
                cdnet_last_start_timestamp_seconds <= on (store, project, target, command) cdnet:last_end_timestamp_seconds
          labels: {severity: warning}
          annotations:
            summary: "cdnet {{ $labels.command }} on {{ $labels.store }} has been silent for six hours."
            description: "A task was killed, or is waiting for a node or a GPU."

        - alert: CdnetScheduleOverdue
          expr: |
            time() - cdnet_last_success_timestamp_seconds > 2 * cdnet_run_interval_seconds
              and on (store, project, target, command) cdnet:silence_seconds > 1800
          labels: {severity: warning}
          annotations:
            summary: "Project {{ $labels.project }} on {{ $labels.store }} has missed two scheduled runs."
            description: "See `cdnet schedule list` and `cdnet runs`."

        - alert: CdnetPromotionRefused
          expr: cdnet_promotion_refused == 1
          labels: {severity: warning}
          annotations:
            summary: "The newest {{ $labels.target }} model of project {{ $labels.project }} was not promoted."
            description: "`cdnet models` gives the reason. The earlier model is still in use."

        - alert: CdnetSlidesFailing
          expr: sum without (status) (cdnet_slides{status="failed"}) / sum without (status) (cdnet_slides) > 0.02
          labels: {severity: warning}
          annotations:
            summary: "{{ $value | humanizePercentage }} of the slides failed on {{ $labels.store }}."
            description: "The run's slides table gives each one's reason."

        - alert: CdnetNoBetterThanChance
          expr: |
            cdnet_test_score{metric=~"auc|c_index", part="low"} <= 0.5
            or cdnet_test_score{metric=~"kappa|pearson_r", part="low"} <= 0
          labels: {severity: info}
          annotations:
            summary: "The {{ $labels.metric }} of cdnet {{ $labels.command }} on {{ $labels.store }} cannot be told from chance."
            description: "Its 95% interval reaches 0.5 (AUC, C-index) or 0 (kappa, Pearson r)."

        - alert: CdnetPushgatewayDown
          expr: absent(up{job="cdnet-pushgateway"} == 1)
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "Prometheus cannot scrape cdnet's Pushgateway."
            description: "Runs go on, but no other cdnet alert can fire."
