# The daemon's history, by the time of the prediction. Grafana fills in the token from its environment.
apiVersion: 1
datasources:
  # The dashboards know this source by the start of its name.
  - name: Model monitor history
    uid: model-monitor-history
    type: prometheus
    access: proxy
    # Replace `default` with the daemon's namespace.
    url: http://model-monitor.default.svc:8077/prometheus
    # The daemon asks for its token only under `token_guards: everything`. As a password, the token can only read.
    basicAuth: true
    basicAuthUser: grafana
    secureJsonData:
      basicAuthPassword: $MONITOR_TOKEN
    jsonData:
      manageAlerts: false
