# For `promtool test rules`. The cases ask for ALERTS, so that rewording an alert breaks none.
rule_files: [../alerts.yaml]

tests:
  - name: a busy, healthy proxy raises nothing
    interval: 1m
    input_series:
      - {series: 'idemproxy_store_up{job="a"}', values: 1x30}
      - {series: 'idemproxy_store_may_evict{job="a"}', values: 0x30}
      - {series: 'idemproxy_store_errors_total{job="a"}', values: 0x30}
      - {series: 'idemproxy_answers_unstored{job="a"}', values: 0x30}
      - {series: 'idemproxy_records_unknown_total{job="a"}', values: 0x30}
      - {series: 'idemproxy_reload_success{job="a"}', values: 1x30}
      - {series: 'idemproxy_requests_total{job="a",outcome="stored"}', values: 0+1000x30}
      - {series: 'idemproxy_requests_total{job="a",outcome="upstream_timeout"}', values: 0+1x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 30m, exp_samples: []}

  - name: one unknown record alerts for an hour
    interval: 1m
    input_series:
      - {series: 'idemproxy_records_unknown_total{job="a"}', values: 0x4 1x70}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 4m, exp_samples: []}
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{alertname="IdemproxyRecordsUnknown"}', value: 1}]
      - {expr: ALERTS, eval_time: 70m, exp_samples: []}

  - name: a refused retry alerts, although the proxy that lost the write was never scraped
    interval: 1m
    input_series:
      - {series: 'idemproxy_records_unknown_total{job="a"}', values: 0x75}
      - {series: 'idemproxy_writes_held_total{job="a"}', values: 0x4 1x70}
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples: [{labels: '{alertname="IdemproxyRecordsUnknown"}', value: 1}]
      - {expr: ALERTS, eval_time: 70m, exp_samples: []}

  - name: a blip of the store is let pass, and an outage is not
    interval: 1m
    input_series:
      - {series: 'idemproxy_store_up{job="a"}', values: 1 0 1 1 0x5}
    promql_expr_test:
      - {expr: *firing, eval_time: 1m, exp_samples: []}
      - expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="IdemproxyStoreDown"}', value: 1}]

  - name: a store that answers pings but takes no answers
    interval: 1m
    input_series:
      - {series: 'idemproxy_store_up{job="a"}', values: 1x10}
      - {series: 'idemproxy_store_errors_total{job="a"}', values: 0+20x10}
      - {series: 'idemproxy_answers_unstored{job="a"}', values: 2x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="IdemproxyStoreErrors"}', value: 1}
          - {labels: '{alertname="IdemproxyAnswersUnstored"}', value: 1}

  - name: only the service whose upstream fails alerts
    interval: 1m
    input_series:
      - {series: 'idemproxy_requests_total{job="a",outcome="stored"}', values: 0+90x15}
      - {series: 'idemproxy_requests_total{job="a",outcome="upstream_unreachable"}', values: 0+10x15}
      - {series: 'idemproxy_requests_total{job="b",outcome="stored"}', values: 0+9000x15}
    promql_expr_test:
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="IdemproxyUpstreamFailing",job="a"}', value: 1}]
