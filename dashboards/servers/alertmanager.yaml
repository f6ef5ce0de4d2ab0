route:
  receiver: webhook
  group_by: [alertname, service_name, gen_ai_agent_name]
  group_wait: 10s
  group_interval: 30s
  repeat_interval: 4h

receivers:
  - name: webhook
    webhook_configs:
      # docker-compose.yml writes this file from ALERT_WEBHOOK_URL.
      - url_file: /etc/alertmanager/webhook-url
        send_resolved: true
