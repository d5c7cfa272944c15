# For a Prometheus in the cluster, with the key `read-key` of the secret `runlane` mounted under /etc/runlane.
# It finds pods through the headless services in kubernetes/monitoring.yaml.
global:
  scrape_interval: 15s
rule_files:
  - alerts.yaml
scrape_configs:
  - job_name: runlane-worker
    dns_sd_configs:
      - {names: [worker-pods.runlane.svc.cluster.local], type: A, port: 9100}
  - job_name: runlane-gateway
    authorization:
      credentials_file: /etc/runlane/read-key
    dns_sd_configs:
      - {names: [gateway-pods.runlane.svc.cluster.local], type: A, port: 8000}
