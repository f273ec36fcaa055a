# The whole stack on simulated traffic: `docker compose up`, then open http://127.0.0.1:3000.
# `SIMULATORS=0 docker compose up` leaves the simulator out, and deploy/compose-cluster.yml runs several workers.
# See docs/deployment.md.
name: model-monitor

x-product: &product
  build: {context: ., dockerfile: deploy/Dockerfile}
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-probe: &probe
  interval: 10s
  timeout: 10s
  start_period: 60s

services:
  kafka:
    image: apache/kafka:4.3.1
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      # A client goes on to the address that its listener advertises, and the host and the network need different ones.
      KAFKA_LISTENERS: HOST://:9092,NETWORK://:19092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,NETWORK://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,NETWORK:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: NETWORK
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      <<: *probe
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]

  monitor:
    <<: *product
    restart: unless-stopped
    # Time for the last commit after SIGTERM.
    stop_grace_period: 30s
    ports: ["127.0.0.1:8077:8077"]
    volumes:
      - ./deploy/monitor.yml:/etc/model-monitor/monitor.yml:ro
      - monitor:/var/lib/model-monitor
    depends_on:
      kafka: {condition: service_healthy}

  simulator:
    <<: *product
    restart: unless-stopped
    init: true
    command: [simulate, --kafka, "kafka:19092"]
    deploy:
      replicas: ${SIMULATORS:-1}
    # The image's check asks for the daemon's port, which the simulator does not open.
    healthcheck: {disable: true}
    depends_on:
      kafka: {condition: service_healthy}

  prometheus:
    image: prom/prometheus:v3.13.5
    restart: unless-stopped
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      # By default, a page on any site may read the results of queries.
      - --web.cors.origin=http://127\.0\.0\.1:9090
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    healthcheck:
      <<: *probe
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]

  alertmanager:
    image: prom/alertmanager:v0.34.2
    restart: unless-stopped
    # A browser on the host can reach a container's own address too, so Alertmanager listens on the proxy's loopback.
    network_mode: service:alertmanager-proxy
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --web.listen-address=127.0.0.1:9095
      - --web.external-url=http://127.0.0.1:9093
      - --cluster.listen-address=
    volumes:
      - ./deploy/alertmanager:/etc/alertmanager:ro
      - alertmanager:/alertmanager
    healthcheck:
      <<: *probe
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9093/-/ready"]
    depends_on:
      alertmanager-proxy: {condition: service_started, restart: true}

  alertmanager-proxy:
    image: nginx:1.28.0
    restart: unless-stopped
    user: nginx
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    networks:
      default: {aliases: [alertmanager]}
    ports: ["127.0.0.1:9093:9093"]
    volumes:
      - ./deploy/alertmanager-proxy/nginx.conf:/etc/nginx/nginx.conf:ro
      - /tmp
    healthcheck:
      <<: *probe
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:9093/-/ready"]

  grafana:
    image: grafana/grafana:13.2.3
    restart: unless-stopped
    environment:
      # No account exists, so there is no password to guess. Visitors can look, but not edit.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      # Any other host name is redirected here, so a page that points its own name at this address is no visitor.
      GF_SERVER_DOMAIN: 127.0.0.1
      GF_SERVER_ENFORCE_DOMAIN: "true"
      # The Prometheus data source is a plugin, which would otherwise update itself at each start.
      GF_PLUGINS_PREINSTALL_AUTO_UPDATE: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/overview.json
      # For the data source in deploy/grafana/datasources/history.yml.
      MONITOR_URL: http://monitor:8077
      MONITOR_TOKEN: ${MONITOR_TOKEN:-}
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./deploy/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./dashboards/json:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    healthcheck:
      <<: *probe
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
    depends_on:
      prometheus: {condition: service_healthy}

volumes:
  kafka:
  monitor:
  prometheus:
  alertmanager:
  grafana:
