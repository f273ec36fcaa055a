# Goes in /etc/model-monitor. Each ${NAME} is a line NAME=VALUE of secrets.env there.
# The unit lets the daemon write to this folder only.
state: /var/lib/model-monitor
# kafka: {bootstrap_servers: "localhost:9092"}
models:
  fraud: {task: binary}
