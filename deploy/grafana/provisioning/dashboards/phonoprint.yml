apiVersion: 1
providers:
  - name: phonoprint
    type: file
    disableDeletion: true
    options:
      path: /etc/grafana/dashboards
