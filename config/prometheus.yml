# An example for Prometheus. Keep alerts.yml beside it, and check both with: promtool check config prometheus.yml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The alert RdmadDown relies on this job name.
  - job_name: rdmad
    static_configs:
      # For other hosts, set http.metrics_listen in their rdmad.toml, and list those addresses: "node1:9475".
      - targets: ["127.0.0.1:9474"]
