# Each ${NAME} is a key of the Secret `model-monitor`.
listen: 0.0.0.0:8077
# kserve_listen: 0.0.0.0:8078
state: /var/lib/model-monitor
token: ${MONITOR_TOKEN}
# kafka: {bootstrap_servers: "kafka:9092"}
models:
  fraud: {task: binary}
