groups:
  - name: typica
    rules:
      - alert: TypicaDown
        expr: absent(up{job="typica"} == 1)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No replica answers.

      - alert: TypicaStalled
        expr: typica_requests_running > 0 and rate(typica_generated_tokens_total[2m]) == 0 and rate(typica_prompt_tokens_total[2m]) == 0
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has requests and makes no tokens."

      - alert: TypicaErrors
        # A stream that fails has had its 200 already, so replies are counted as well as responses.
        expr: |
          sum(rate(typica_http_responses_total{status=~"5.."}[5m])) / sum(rate(typica_http_responses_total{route!~"/health|/ready|/metrics"}[5m])) > 0.02
          or sum(rate(typica_finishes_total{reason="error"}[5m])) / sum(rate(typica_finishes_total[5m])) > 0.02
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Over 2% of requests fail.

      - alert: TypicaRestarting
        expr: changes(process_start_time_seconds{job="typica"}[30m]) > 2
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps restarting."

      - alert: TypicaFallback
        expr: typica_fallbacks > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} runs a slower form of something. Its log says what and why."

      - alert: TypicaQueueFull
        expr: sum(rate(typica_http_responses_total{status="429"}[5m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Requests are refused with 429. Add replicas.

      - alert: TypicaSlowFirstToken
        expr: histogram_quantile(0.95, sum by (le) (rate(typica_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: One reply in twenty waits over 5 s for its first token.

      - alert: TypicaCacheTooSmall
        expr: rate(typica_preemptions_total[5m]) > 0.5
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps preempting. Enlarge the KV cache or lower --max-num-seqs."
