# POD_IP comes from the Deployment. Each other ${NAME} is a key of the Secret `model-monitor`.
listen: 0.0.0.0:8077
state: ${MONITOR_STATE}
token: ${MONITOR_TOKEN}
kafka: {bootstrap_servers: "kafka:9092"}
cluster:
  shards: 16
  advertise: ${POD_IP}:8077
models:
  fraud: {task: binary}
