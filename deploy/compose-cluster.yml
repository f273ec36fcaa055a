# Several workers on PostgreSQL, in place of the single daemon. From the repository's root:
#   docker compose -f docker-compose.yml -f deploy/compose-cluster.yml up
# Paths here are relative to that root. See docs/deployment.md.
services:
  monitor:
    deploy:
      replicas: 0

  grafana:
    environment:
      # Any worker will do, since each passes a query on to the evaluator.
      MONITOR_URL: http://worker:8077

  postgres:
    image: postgres:17.6
    restart: unless-stopped
    environment:
      POSTGRES_USER: monitor
      # There is no default: without one, the server refuses to start and says so.
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, monitor]
      interval: 10s
      timeout: 10s
      start_period: 60s

  worker:
    build: {context: ., dockerfile: deploy/Dockerfile}
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    stop_grace_period: 60s
    deploy:
      replicas: ${WORKERS:-3}
    environment:
      PGPASSWORD: ${POSTGRES_PASSWORD:-}
      # The index's files belong on a disk, and /tmp is memory.
      TMPDIR: /var/lib/model-monitor
    # Each gets a free port: `docker compose port worker 8077`.
    ports: ["127.0.0.1::8077"]
    volumes:
      - ./deploy/cluster.yml:/etc/model-monitor/monitor.yml:ro
      - /var/lib/model-monitor
    depends_on:
      kafka: {condition: service_healthy}
      postgres: {condition: service_healthy}

volumes:
  postgres:
