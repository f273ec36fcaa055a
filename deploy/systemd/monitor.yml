# Goes in /etc/model-monitor. Each ${NAME} is a line NAME=VALUE of secrets.env there.
# The unit lets the daemon write to this folder only.
state: /var/lib/model-monitor
# kafka:
#   bootstrap_servers: localhost:9092
#   options:
#     security_protocol: SSL
#     ssl_certfile: /etc/model-monitor/client.crt
#     ssl_keyfile: ${CREDENTIALS_DIRECTORY}/client.key
models:
  fraud: {task: binary}
