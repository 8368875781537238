# Run ./make-secrets first; see docs/deployment.md. Published ports are on loopback.
name: phonoprint

x-service: &service
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local}  # rotates logs, unlike the default driver

x-phonoprint: &phonoprint
  <<: *service
  build: {context: .., dockerfile: deploy/Dockerfile}
  init: true
  read_only: true
  cap_drop: [ALL]
  tmpfs: [/tmp]

services:
  rabbitmq:
    <<: *service
    image: rabbitmq:4.2
    hostname: rabbitmq  # the node name determines the data directory
    user: rabbitmq  # otherwise the health check, as root, may create the Erlang cookie first
    ports: ["127.0.0.1:5672:5672"]
    networks: [broker]
    secrets: [definitions]
    volumes:
      - rabbitmq:/var/lib/rabbitmq
      - ./compose-rabbitmq.conf:/etc/rabbitmq/conf.d/90-accounts.conf:ro
    healthcheck:
      test: [CMD, rabbitmq-diagnostics, --quiet, check_port_listener, "5672"]
      interval: 15s
      timeout: 15s
      start_period: 2m
    stop_grace_period: 1m

  postgres:
    <<: *service
    image: postgres:17
    environment:
      POSTGRES_USER: phonoprint
      POSTGRES_PASSWORD_FILE: /run/secrets/postgres-password
    networks: [store]
    secrets: [postgres-password]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, because the first start's temporary server listens on the Unix socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, phonoprint]
      interval: 5s
      start_period: 1m

  phonoprint:
    <<: *phonoprint
    command: [serve]
    environment:
      PHONOPRINT_BROKER_FILE: /run/secrets/service-url
      PHONOPRINT_STORE_FILE: /run/secrets/store-url
    networks: [broker, store, monitoring]
    secrets: [service-url, store-url]
    volumes: ["kernels:/var/cache/phonoprint"]
    depends_on:
      rabbitmq: {condition: service_healthy}
      postgres: {condition: service_healthy}
    stop_grace_period: 30s

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    networks: [monitoring]
    volumes:
      - prometheus:/prometheus
      - ./prometheus:/etc/prometheus:ro

  grafana:
    <<: *service
    image: grafana/grafana:12.2.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana-password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/phonoprint.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    networks: [monitoring]
    secrets: [grafana-password]
    volumes:
      - grafana:/var/lib/grafana
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    depends_on: [prometheus]

  demo-traffic:
    <<: *phonoprint
    profiles: [demo]
    restart: on-failure:3
    entrypoint: [/usr/local/bin/demo-traffic]
    environment:
      PHONOPRINT_BROKER_FILE: /run/secrets/application-url
      PHONOPRINT_STORE_FILE: /run/secrets/store-url
    networks: [broker, store]
    secrets: [application-url, store-url]
    volumes:
      - ./demo-traffic:/usr/local/bin/demo-traffic:ro
      - demo:/var/lib/phonoprint
      - kernels:/var/cache/phonoprint
    healthcheck: {disable: true}
    depends_on:
      phonoprint: {condition: service_healthy}

networks:
  broker:
  monitoring:
  store: {internal: true}

secrets:
  application-url: {file: secrets/application.url}
  definitions: {file: secrets/definitions.json}
  grafana-password: {file: secrets/grafana.password}
  postgres-password: {file: secrets/postgres.password}
  service-url: {file: secrets/service.url}
  store-url: {file: secrets/store.url}

volumes:
  demo:
  grafana:
  kernels:
  postgres:
  prometheus:
  rabbitmq:
