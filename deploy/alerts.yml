# These Prometheus rules expect a scrape job named "appliance". docs/metrics.md says what to do.
groups:
  - name: appliance
    rules:
      - alert: ApplianceUnreachable
        expr: up{job="appliance"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped: it is down, or the scrape's key is revoked."

      - alert: ApplianceUnhealthy
        expr: appliance_healthy == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has served nothing for ten minutes."

      - alert: ApplianceEngineRestarted
        expr: increase(appliance_engine_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The engine of {{ $labels.instance }} died or hung; the log's engine_failed line says why."

      - alert: ApplianceSafeMode
        expr: appliance_safe_mode == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves without its fastest kernels; the log's safe_mode line says why."

      - alert: ApplianceReloadFailed
        expr: appliance_reload_failed == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} could not reload, so a change to its keys, policy or certificate is not in force."

      - alert: ApplianceErrors
        expr: |
          sum by (instance) (rate(appliance_errors_total{code=~"internal_error|engine_error|restarting"}[5m]))
            / sum by (instance) (rate(appliance_requests_total{route=~"/v1/.*"}[5m])) > 0.01
        # A single burst stays in the rate for less than five minutes, so this must be shorter.
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of the requests to {{ $labels.instance }} fail through its own fault."

      - alert: ApplianceHelperCrashed
        expr: increase(appliance_helper_failures_total{cause="crash"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A helper process of {{ $labels.instance }} crashed; the log's helper_failed line has its stack."

      - alert: ApplianceOverloaded
        expr: |
          sum by (instance) (rate(appliance_errors_total{code=~"queue_full|too_many_connections|too_many_bodies"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing requests for lack of room."

      - alert: ApplianceSlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (instance, le) (rate(appliance_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "On {{ $labels.instance }} one request in twenty waits over 5 s for its first token."

      - alert: ApplianceCacheTooSmall
        expr: rate(appliance_preemptions_total[5m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps preempting: its running requests do not fit in the cache."

      - alert: ApplianceStoreFailing
        expr: increase(appliance_store_failures_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot read or write its stored responses."

      - alert: ApplianceKeysRefused
        expr: rate(appliance_errors_total{code="invalid_api_key"}[5m]) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A client of {{ $labels.instance }} has a wrong key, or is guessing."
