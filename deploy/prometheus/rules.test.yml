rule_files:
  - rules.yml

tests:
  - name: a busy replica raises nothing, though another is down
    interval: 1m
    input_series:
      - series: up{job="typica", instance="a"}
        values: 1x20
      - series: up{job="typica", instance="b"}
        values: 0x20
      - series: process_start_time_seconds{job="typica", instance="a"}
        values: 1x10 2x10
      - series: typica_requests_running{instance="a"}
        values: 8x20
      - series: typica_generated_tokens_total{instance="a"}
        values: 0+900x20
      - series: typica_prompt_tokens_total{instance="a"}
        values: 0x20
      - series: typica_preemptions_total{instance="a"}
        values: 0+1x20
      - series: typica_http_responses_total{status="200"}
        values: 0+100x20
      - series: typica_http_responses_total{status="503"}
        values: 0+1x20
      - series: typica_http_responses_total{status="429"}
        values: 7x20
      - series: typica_time_to_first_token_seconds_bucket{le="5.0"}
        values: 0+99x20
      - series: typica_time_to_first_token_seconds_bucket{le="+Inf"}
        values: 0+100x20
    alert_rule_test:
      - {alertname: TypicaDown, eval_time: 20m, exp_alerts: []}
      - {alertname: TypicaStalled, eval_time: 20m, exp_alerts: []}
      - {alertname: TypicaErrors, eval_time: 20m, exp_alerts: []}
      - {alertname: TypicaRestarting, eval_time: 20m, exp_alerts: []}
      - {alertname: TypicaQueueFull, eval_time: 20m, exp_alerts: []}
      - {alertname: TypicaSlowFirstToken, eval_time: 20m, exp_alerts: []}
      - {alertname: TypicaCacheTooSmall, eval_time: 20m, exp_alerts: []}

  - name: every replica is down
    interval: 1m
    input_series:
      - series: up{job="typica", instance="a"}
        values: 1 0x20
    alert_rule_test:
      - alertname: TypicaDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No replica answers.

  - name: the engine hangs
    interval: 1m
    input_series:
      - series: typica_requests_running{instance="a"}
        values: 8x20
      - series: typica_generated_tokens_total{instance="a"}
        values: 900x20
      - series: typica_prompt_tokens_total{instance="a"}
        values: 900x20
    alert_rule_test:
      - alertname: TypicaStalled
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: a has requests and makes no tokens.

  - name: probes do not hide failing requests
    interval: 1m
    input_series:
      - series: typica_http_responses_total{route="/ready", status="200"}
        values: 0+1000x20
      - series: typica_http_responses_total{route="/v1/completions", status="200"}
        values: 0+9x20
      - series: typica_http_responses_total{route="/v1/completions", status="500"}
        values: 0+1x20
    alert_rule_test:
      - alertname: TypicaErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Over 2% of requests fail.

  - name: streams fail after their 200
    interval: 1m
    input_series:
      - series: typica_finishes_total{reason="stop"}
        values: 0+9x20
      - series: typica_finishes_total{reason="error"}
        values: 0+1x20
    alert_rule_test:
      - alertname: TypicaErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Over 2% of requests fail.

  - name: a replica crashes again and again
    interval: 1m
    input_series:
      - series: process_start_time_seconds{job="typica", instance="a"}
        values: 1x3 2x3 3x3 4x3
    alert_rule_test:
      - alertname: TypicaRestarting
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, job: typica}
            exp_annotations:
              summary: a keeps restarting.

  - name: the queue stays full
    interval: 1m
    input_series:
      - series: typica_http_responses_total{status="429"}
        values: 0+5x20
    alert_rule_test:
      - alertname: TypicaQueueFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Requests are refused with 429. Add replicas.

  - name: first tokens are late
    interval: 1m
    input_series:
      - series: typica_time_to_first_token_seconds_bucket{le="5.0"}
        values: 0+80x20
      - series: typica_time_to_first_token_seconds_bucket{le="10.0"}
        values: 0+100x20
      - series: typica_time_to_first_token_seconds_bucket{le="+Inf"}
        values: 0+100x20
    alert_rule_test:
      - alertname: TypicaSlowFirstToken
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: One reply in twenty waits over 5 s for its first token.

  - name: the cache thrashes
    interval: 1m
    input_series:
      - series: typica_preemptions_total{instance="a"}
        values: 0+60x20
    alert_rule_test:
      - alertname: TypicaCacheTooSmall
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: a keeps preempting. Enlarge the KV cache or lower --max-num-seqs.

  - name: one replica has replaced a kernel
    interval: 1m
    input_series:
      - series: typica_fallbacks{instance="a"}
        values: 2x5
      - series: typica_fallbacks{instance="b"}
        values: 0x5
    alert_rule_test:
      - alertname: TypicaFallback
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: a runs a slower form of something. Its log says what and why.
