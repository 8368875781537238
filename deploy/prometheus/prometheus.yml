# For the Compose stack. Elsewhere, add alerts.yml and a job like this one to your Prometheus.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # One job for each deployment, with a name that starts with phonoprint.
  - job_name: phonoprint
    dns_sd_configs:  # discovers every replica
      - names: [phonoprint]
        type: A
        port: 9464
        refresh_interval: 15s
