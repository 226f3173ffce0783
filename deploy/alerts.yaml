# Prometheus rules. Counters are summed by job and namespace, so that a service alerts once
# however many replicas it has.
groups:
  - name: idemproxy
    rules:
      # A proxy may exit before its count is scraped, so refused retries count too.
      - alert: IdemproxyRecordsUnknown
        expr: |
          sum by (job, namespace) (increase(idemproxy_records_unknown_total[1h])) > 0
          or sum by (job, namespace) (increase(idemproxy_writes_held_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: A write may or may not have run, and its key may be held.
          action: >-
            Run `idemproxy records list --state unknown` and look for each write in the upstream.
            If it ran, `idemproxy records resolve ID --status STATUS --body BODY`; if not,
            `idemproxy records release ID`.

      - alert: IdemproxyStoreDown
        expr: idemproxy_store_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The store does not answer, so writes cannot be guarded.
          action: Restore Redis, or the embedded store's disk. The proxy's log has the cause.

      # A full Redis still answers pings.
      - alert: IdemproxyStoreErrors
        expr: sum by (job, namespace) (rate(idemproxy_store_errors_total[2m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Store operations keep failing.
          action: Read the cause in the proxy's log. If Redis is full, raise maxmemory; never flush it or let it evict.

      - alert: IdemproxyAnswersUnstored
        expr: idemproxy_answers_unstored > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Answers that clients have seen exist only in the proxy's memory.
          action: Restore the store, and do not restart the proxy before then, or these records become unknown.

      - alert: IdemproxyUnprotectedWrites
        expr: sum by (job, namespace) (increase(idemproxy_unprotected_writes_total[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: Writes were forwarded unguarded, as on_store_error = "forward" allows.
          action: Restore the store, then look in the upstream for duplicates from that time.

      - alert: IdemproxyStoreMayEvict
        expr: max by (job, namespace) (idemproxy_store_may_evict) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Redis may evict records, which would let their writes run again.
          action: Set `maxmemory-policy noeviction`, or give idemproxy a Redis of its own.

      - alert: IdemproxyStoreSlow
        expr: |
          histogram_quantile(0.99,
            sum by (job, namespace, le) (rate(idemproxy_store_duration_seconds_bucket[5m]))
          ) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One store operation in a hundred takes over 250 ms.
          action: Check the store's disk and CPU. Past store.timeout, guarded writes fail.

      - alert: IdemproxyUpstreamFailing
        expr: |
          sum by (job, namespace) (rate(idemproxy_requests_total{outcome=~"upstream_unreachable|upstream_timeout"}[5m]))
          / sum by (job, namespace) (rate(idemproxy_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of requests find the upstream unreachable or too slow.
          action: Check the upstream. If it is meant to be this slow, raise upstream.timeout.

      - alert: IdemproxyOverloaded
        expr: sum by (job, namespace) (rate(idemproxy_requests_total{outcome="overloaded"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Guarded writes are refused for lack of room.
          action: Look for a slow upstream or a full spool; then add replicas, or raise server.max_in_flight or server.max_spool.

      - alert: IdemproxyKeysReused
        expr: sum by (job, namespace, route) (rate(idemproxy_requests_total{outcome="key_reused"}[5m])) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Clients keep sending used keys with different requests.
          action: Run `idemproxy compare` on two of the bodies. Mend the client, or list a field that may differ in compare.ignore.

      - alert: IdemproxyReloadFailed
        expr: idemproxy_reload_success == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A new configuration or certificate was refused, and a restart would fail on it.
          action: Run `idemproxy check`, mend what it or the log names, and send SIGHUP.

      - alert: IdemproxyLogLinesDropped
        expr: increase(idemproxy_log_lines_dropped_total[10m]) > 0
        labels: {severity: info}
        annotations:
          summary: The log has gaps, because its reader is too slow.
          action: Check the log collector, or set log.calls = false.
