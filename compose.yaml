# Kafka, MongoDB, PostgreSQL, and workers that run the events example on them. For development only.
#
#   docker compose up --wait --scale worker=3
#   echo '{"order": "A-1", "status": "paid"}' | docker compose run --rm -T worker publish orders.changed - --key A-1
#   docker compose run --rm worker status
#
# From the host: kafka://localhost:9092, mongodb://localhost, postgresql://tokenbus:local-only@localhost/tokenbus
name: tokenbus

services:
  kafka:
    image: apache/kafka:4.4.0
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: CONTAINERS
      KAFKA_LISTENERS: HOST://:9092,CONTAINERS://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,CONTAINERS://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,CONTAINERS:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    healthcheck:
      test: ["CMD", "/opt/kafka/bin/kafka-topics.sh", "--bootstrap-server", "kafka:19092", "--list"]
      interval: 15s
      timeout: 15s
      start_period: 60s

  mongodb:
    image: mongo:8.0
    ports: ["127.0.0.1:27017:27017"]
    volumes: ["mongodb:/data/db"]
    healthcheck:
      test: ["CMD", "mongosh", "--quiet", "--eval", "db.adminCommand('ping')"]
      interval: 15s
      timeout: 15s
      start_period: 60s

  postgres:
    image: postgres:17
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql/data"]
    environment:
      POSTGRES_USER: tokenbus
      POSTGRES_PASSWORD: local-only
    healthcheck:
      # Over TCP, since the image's set-up runs a passing server on the socket alone.
      test: ["CMD", "pg_isready", "--host", "127.0.0.1", "--username", "tokenbus"]
      interval: 5s
      start_period: 60s

  worker:
    build: .
    init: true
    restart: unless-stopped
    stop_grace_period: 1m # jobs in flight may finish
    depends_on:
      kafka: { condition: service_healthy }
      postgres: { condition: service_healthy }
    volumes: ["data:/data"] # the payloads and the example's database, which all workers share
    configs:
      - { source: project, target: /project/tokenbus.toml }
    environment:
      BUS: kafka://kafka:19092
      LEDGER: postgresql://tokenbus:local-only@postgres/tokenbus
      DATA: /data
    healthcheck:
      test: ["CMD", "tokenbus", "check"]
      interval: 30s
      timeout: 20s
      start_period: 30s

configs:
  project:
    content: |
      bus = "$${BUS}"
      ledger = "$${LEDGER}"
      payloads = "$${DATA}/payloads"
      namespace = "example"

      [connections]
      shop = "sqlite:///$${DATA}/shop.db"

      [profiles.latest]
      handler = "steps:latest"
      subscribe = ["orders.changed"]
      transaction = "shop"

      [profiles.audit]
      handler = "steps:audit"
      subscribe = ["orders.changed"]
      transaction = "shop"
      batch = 500

volumes:
  kafka:
  mongodb:
  postgres:
  data:
