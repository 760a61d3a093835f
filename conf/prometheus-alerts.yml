# Alert rules for ollama-sidecar. List this file under rule_files, and name the scrape job ollama-sidecar.
groups:
  - name: ollama-sidecar
    rules:
      - alert: SidecarDown
        expr: up{job="ollama-sidecar"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"
          description: See `systemctl status ollama-sidecar`, and check that Prometheus has the admin token.

      - alert: SidecarUpstreamAway
        expr: sidecar_upstream_up == 0 or sidecar_breaker_open == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Ollama behind {{ $labels.instance }} is away or failing"
          description: "`ollama-sidecar status` names the cause. See `journalctl -u ollama`."

      - alert: SidecarQueueStuck
        expr: >-
          sidecar_running > 0 and sidecar_oldest_wait_seconds > 900
          unless on (job, instance) rate(sidecar_wait_seconds_count[15m]) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Requests wait at {{ $labels.instance }}, and none has finished for 15 minutes"
          description: Find the one that runs with `ollama-sidecar status` and cancel it. queue.maxRun does that for you.

      - alert: SidecarQueueNearlyFull
        expr: sidecar_queue_depth > 0.8 * sidecar_queue_capacity
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} requests wait at {{ $labels.instance }}"
          description: When it is full, the caller with the most waiting is refused. `ollama-sidecar top` shows who.

      - alert: SidecarInteractiveWaitsLong
        expr: histogram_quantile(0.9, rate(sidecar_wait_seconds_bucket{priority="interactive"}[10m])) > 30
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One interactive request in ten waits over 30 s at {{ $labels.instance }}"
          description: "Give batch jobs priority: background, or lower queue.maxTurn."

      - alert: SidecarModelOnCpu
        expr: sidecar_model_on_gpu_ratio > 0 < 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of {{ $labels.model }} is on the GPU"
          description: "`ollama-sidecar status` names a context length to try."

      - alert: SidecarModelReloads
        expr: increase(sidecar_events_total{event="reload"}[15m]) > 10
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} keeps being reloaded"
          description: "`ollama-sidecar status` names the caller that forces it."

      - alert: SidecarConfigNotApplied
        expr: sidecar_config_ok == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The configuration saved at {{ $labels.instance }} is not in force"
          description: After a restart, every request may be refused. `ollama-sidecar status` names the fault.

      - alert: SidecarUsageNotStored
        expr: sidecar_usage_store_ok == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot store usage"
          description: It is kept in memory meanwhile. `ollama-sidecar status` names the file and the cause.

      - alert: SidecarClusterAway
        expr: sidecar_cluster_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the store at cluster.url"
          description: Until it can, this machine enforces the limits by itself.
