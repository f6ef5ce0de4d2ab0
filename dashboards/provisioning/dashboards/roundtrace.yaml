apiVersion: 1
providers:
  - name: roundtrace
    folder: roundtrace
    options:
      path: /etc/grafana/roundtrace
