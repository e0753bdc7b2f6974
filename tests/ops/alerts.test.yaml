# For `promtool test rules`. Time starts at 0, and a series has a value every five minutes.
rule_files: [rules.yaml]
evaluation_interval: 5m
tests:
  - name: a failure fires once no retry reports, until a success
    interval: 5m
    input_series:
      - {series: 'cdnet_last_failure_timestamp_seconds{store="s", project="p", command="run"}', values: 60x40}
      - {series: 'cdnet_last_success_timestamp_seconds{store="s", project="p", command="run"}', values: 0x19 6000x20}
      - {series: 'push_time_seconds{store="s", project="p", command="run"}', values: 60x19 6000x20}
    promql_expr_test:
      - expr: count(ALERTS{alertname="CdnetRunFailed", alertstate="firing"}) or vector(0)
        eval_time: 20m
        exp_samples: [{value: 0}]
      - expr: count(ALERTS{alertname="CdnetRunFailed", alertstate="firing"}) or vector(0)
        eval_time: 40m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="CdnetRunFailed", alertstate="firing"}) or vector(0)
        eval_time: 180m
        exp_samples: [{value: 0}]

  - name: a first run that fails fires, whatever another project does
    interval: 5m
    input_series:
      - {series: 'cdnet_last_failure_timestamp_seconds{store="s", project="p", command="run"}', values: 60x20}
      - {series: 'push_time_seconds{store="s", project="p", command="run"}', values: 60x20}
      - {series: 'cdnet_last_success_timestamp_seconds{store="s", project="other", command="run"}', values: 120x20}
      - {series: 'push_time_seconds{store="s", project="other", command="run"}', values: 120x20}
    promql_expr_test:
      - expr: count(ALERTS{alertname="CdnetRunFailed", alertstate="firing"}) or vector(0)
        eval_time: 40m
        exp_samples: [{value: 1}]

  - name: one target's success ends no failure of another's
    interval: 5m
    input_series:
      - {series: 'cdnet_last_failure_timestamp_seconds{store="s", project="p", target="er", command="run"}', values: 60x20}
      - {series: 'push_time_seconds{store="s", project="p", target="er", command="run"}', values: 60x20}
      - {series: 'cdnet_last_failure_timestamp_seconds{store="s", target="her2", command="run"}', values: 60x20}
      - {series: 'push_time_seconds{store="s", target="her2", command="run"}', values: 60x20}
      - {series: 'cdnet_last_success_timestamp_seconds{store="s", project="p", target="pr", command="run"}', values: 120x20}
      - {series: 'push_time_seconds{store="s", project="p", target="pr", command="run"}', values: 120x20}
    promql_expr_test:
      - expr: count(ALERTS{alertname="CdnetRunFailed", alertstate="firing"}) or vector(0)
        eval_time: 40m
        exp_samples: [{value: 2}]

  - name: a retry that is at work does not fire
    interval: 5m
    input_series:
      - {series: 'cdnet_last_failure_timestamp_seconds{store="s", project="p", command="run"}', values: 60x20}
      - {series: 'push_time_seconds{store="s", project="p", command="run"}', values: 0+300x20}
    promql_expr_test:
      - expr: count(ALERTS{alertname="CdnetRunFailed", alertstate="firing"}) or vector(0)
        eval_time: 90m
        exp_samples: [{value: 0}]

  - name: a refused sheet has no project, and a later success clears it
    interval: 5m
    input_series:
      - {series: 'cdnet_last_failure_timestamp_seconds{store="s", command="run"}', values: 60x40}
      - {series: 'push_time_seconds{store="s", command="run"}', values: 60x40}
      - {series: 'cdnet_last_success_timestamp_seconds{store="s", project="p", command="run"}', values: 0x19 6000x20}
      - {series: 'push_time_seconds{store="s", project="p", command="run"}', values: 0x19 6000x20}
    promql_expr_test:
      - expr: count(ALERTS{alertname="CdnetRunFailed", alertstate="firing"}) or vector(0)
        eval_time: 40m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="CdnetRunFailed", alertstate="firing"}) or vector(0)
        eval_time: 180m
        exp_samples: [{value: 0}]

  - name: a run that falls silent has stalled
    interval: 5m
    input_series:
      - {series: 'cdnet_last_start_timestamp_seconds{store="s", project="p", command="run"}', values: 60x100}
      - {series: 'cdnet_last_success_timestamp_seconds{store="s", project="p", command="run"}', values: 0x100}
      - {series: 'push_time_seconds{store="s", project="p", command="run"}', values: 600x100}
    promql_expr_test:
      - expr: count(ALERTS{alertname="CdnetRunStalled", alertstate="firing"}) or vector(0)
        eval_time: 5h
        exp_samples: [{value: 0}]
      - expr: count(ALERTS{alertname="CdnetRunStalled", alertstate="firing"}) or vector(0)
        eval_time: 7h
        exp_samples: [{value: 1}]

  - name: a run that ended either way has not
    interval: 5m
    input_series:
      - {series: 'cdnet_last_start_timestamp_seconds{store="s", project="p", command="run"}', values: 60x100}
      - {series: 'cdnet_last_success_timestamp_seconds{store="s", project="p", command="run"}', values: 600x100}
      - {series: 'cdnet_last_failure_timestamp_seconds{store="s", project="p", command="run"}', values: 0x100}
      - {series: 'push_time_seconds{store="s", project="p", command="run"}', values: 600x100}
      - {series: 'cdnet_last_start_timestamp_seconds{store="s", project="other", command="run"}', values: 60x100}
      - {series: 'cdnet_last_failure_timestamp_seconds{store="s", project="other", command="run"}', values: 600x100}
      - {series: 'push_time_seconds{store="s", project="other", command="run"}', values: 600x100}
    promql_expr_test:
      - expr: count(ALERTS{alertname="CdnetRunStalled", alertstate="firing"}) or vector(0)
        eval_time: 7h
        exp_samples: [{value: 0}]

  - name: a schedule is overdue after two gaps, and a run by hand never is
    interval: 5m
    input_series:
      - {series: 'cdnet_last_success_timestamp_seconds{store="s", project="p", command="run"}', values: 0x40}
      - {series: 'cdnet_run_interval_seconds{store="s", project="p", command="run"}', values: 3600x40}
      - {series: 'push_time_seconds{store="s", project="p", command="run"}', values: 0x40}
      - {series: 'cdnet_last_success_timestamp_seconds{store="s", project="other", command="run"}', values: 0x40}
      - {series: 'push_time_seconds{store="s", project="other", command="run"}', values: 0x40}
    promql_expr_test:
      - expr: count(ALERTS{alertname="CdnetScheduleOverdue", alertstate="firing"}) or vector(0)
        eval_time: 110m
        exp_samples: [{value: 0}]
      - expr: count(ALERTS{alertname="CdnetScheduleOverdue", alertstate="firing"}) or vector(0)
        eval_time: 130m
        exp_samples: [{value: 1}]

  - name: a long run that is at work is not overdue
    interval: 5m
    input_series:
      - {series: 'cdnet_last_success_timestamp_seconds{store="s", project="p", command="run"}', values: 0x40}
      - {series: 'cdnet_run_interval_seconds{store="s", project="p", command="run"}', values: 3600x40}
      - {series: 'push_time_seconds{store="s", project="p", command="run"}', values: 0+300x40}
    promql_expr_test:
      - expr: count(ALERTS{alertname="CdnetScheduleOverdue", alertstate="firing"}) or vector(0)
        eval_time: 3h
        exp_samples: [{value: 0}]

  - name: a refusal fires until a run has none
    interval: 5m
    input_series:
      - {series: 'cdnet_promotion_refused{store="s", project="p", command="run"}', values: 0 1 0}
    promql_expr_test:
      - expr: count(ALERTS{alertname="CdnetPromotionRefused", alertstate="firing"}) or vector(0)
        eval_time: 0m
        exp_samples: [{value: 0}]
      - expr: count(ALERTS{alertname="CdnetPromotionRefused", alertstate="firing"}) or vector(0)
        eval_time: 5m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="CdnetPromotionRefused", alertstate="firing"}) or vector(0)
        eval_time: 10m
        exp_samples: [{value: 0}]

  - name: more than one slide in fifty fails
    interval: 5m
    input_series:
      - {series: 'cdnet_slides{store="s", project="p", command="run", status="failed"}', values: 2 3}
      - {series: 'cdnet_slides{store="s", project="p", command="run", status="ok"}', values: 98 97}
    promql_expr_test:
      - expr: count(ALERTS{alertname="CdnetSlidesFailing", alertstate="firing"}) or vector(0)
        eval_time: 0m
        exp_samples: [{value: 0}]
      - expr: count(ALERTS{alertname="CdnetSlidesFailing", alertstate="firing"}) or vector(0)
        eval_time: 5m
        exp_samples: [{value: 1}]

  - name: the interval of the main metric reaches chance
    interval: 5m
    input_series:
      - {series: 'cdnet_test_score{store="s", project="p", command="run", metric="auc", part="low"}', values: 0.6 0.45}
      - {series: 'cdnet_test_score{store="s", project="p", command="run", metric="accuracy", part="low"}', values: 0.3 0.3}
      - {series: 'cdnet_test_score{store="s", project="q", command="run", metric="c_index", part="low"}', values: 0.6 0.45}
      - {series: 'cdnet_test_score{store="s", project="r", command="run", metric="kappa", part="low"}', values: 0.3 -0.1}
    promql_expr_test:
      - expr: count(ALERTS{alertname="CdnetNoBetterThanChance", alertstate="firing"}) or vector(0)
        eval_time: 0m
        exp_samples: [{value: 0}]
      - expr: count(ALERTS{alertname="CdnetNoBetterThanChance", alertstate="firing"}) or vector(0)
        eval_time: 5m
        exp_samples: [{value: 3}]

  - name: the gateway is down for a quarter of an hour
    interval: 5m
    input_series:
      - {series: 'up{job="cdnet-pushgateway"}', values: 1 0x6 1}
    promql_expr_test:
      - expr: count(ALERTS{alertname="CdnetPushgatewayDown", alertstate="firing"}) or vector(0)
        eval_time: 10m
        exp_samples: [{value: 0}]
      - expr: count(ALERTS{alertname="CdnetPushgatewayDown", alertstate="firing"}) or vector(0)
        eval_time: 25m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="CdnetPushgatewayDown", alertstate="firing"}) or vector(0)
        eval_time: 40m
        exp_samples: [{value: 0}]
