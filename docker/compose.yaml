# Servers to try mqdelay on, reachable from this machine only.
#
#   docker compose -f docker/compose.yaml up --wait            amqp://guest:guest@127.0.0.1/
#   docker compose -f docker/compose.yaml up --wait bridge     the same, with a bridge from `delayed` to amq.topic
#   docker compose -f docker/compose.yaml up --wait redis      redis://127.0.0.1
#   docker compose -f docker/compose.yaml up --wait postgres   postgresql://postgres:postgres@127.0.0.1/postgres
#   docker compose -f docker/compose.yaml up --wait rocketmq   rocketmq://127.0.0.1 (see docs/reference/rocketmq.md)
name: mqdelay

services:
  rabbitmq:
    image: rabbitmq:4.3-management
    hostname: rabbitmq # A node files its data under its host name, so the name must not change.
    ports:
      - 127.0.0.1:5672:5672
      - 127.0.0.1:15672:15672
    volumes:
      - rabbitmq:/var/lib/rabbitmq
      - ./advanced.config:/etc/rabbitmq/advanced.config:ro
    healthcheck:
      # Not rabbitmq-diagnostics: run as root during the first boot, it writes a cookie the node cannot read.
      test: [CMD, bash, -c, ": < /dev/tcp/127.0.0.1/5672"]
      interval: 2s
      retries: 60

  bridge:
    profiles: [bridge]
    build:
      context: ..
      dockerfile: docker/Dockerfile
    command: bridge --from delayed --to amq.topic --listen 0.0.0.0:9100 --log-format json
    environment:
      MQDELAY_URL: amqp://guest:guest@rabbitmq/
    depends_on:
      rabbitmq:
        condition: service_healthy
    restart: unless-stopped
    ports:
      - 127.0.0.1:9100:9100
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9100/health')"]
      interval: 5s
      retries: 24

  redis:
    profiles: [redis]
    image: redis:7.0
    # Waiting messages must survive a restart, and must never be evicted to make room.
    command: redis-server --appendonly yes --maxmemory-policy noeviction --protected-mode no
    ports:
      - 127.0.0.1:6379:6379
    volumes:
      - redis:/data
    healthcheck:
      test: redis-cli ping | grep PONG
      interval: 2s
      retries: 60

  postgres:
    profiles: [postgres]
    image: postgres:15
    environment:
      POSTGRES_PASSWORD: postgres
    stop_signal: SIGINT
    ports:
      - 127.0.0.1:5432:5432
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: pg_isready --host 127.0.0.1
      interval: 2s
      retries: 60

  rocketmq:
    profiles: [rocketmq]
    image: mqdelay-test:rocketmq # Run docker/rocketmq/build-image first.
    pull_policy: never
    stop_grace_period: 1m
    ports:
      - 127.0.0.1:8081:8081
    volumes:
      - rocketmq:/data
    healthcheck:
      test: [CMD, test, -e, /tmp/ready]
      interval: 2s
      retries: 60

volumes:
  rabbitmq:
  redis:
  postgres:
  rocketmq:
