# A fleet on one machine. docs/fleet.md says how to start it.
name: lazybridge

x-product: &product
  image: lazybridge-worker:0.1.0
  restart: unless-stopped
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    redis: {condition: service_healthy}
    postgres: {condition: service_healthy}

x-urls: &urls
  LAZYBRIDGE_BROKER_URL: redis://:${REDIS_PASSWORD:?Set it in deploy/.env}@redis:6379/0
  LAZYBRIDGE_STORE_URL: postgresql://lazybridge:${POSTGRES_PASSWORD:?Set it in deploy/.env}@postgres:5432/lazybridge

services:
  # It saves nothing: the store refills an empty broker.
  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --port, "6379", --save, "", --requirepass, "${REDIS_PASSWORD:?Set it in deploy/.env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?Set it in deploy/.env}
    ports: ["127.0.0.1:6379:6379"]
    healthcheck:
      test: [CMD, redis-cli, -e, -p, "6379", ping]
      interval: 5s

  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: lazybridge
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set it in deploy/.env}
    volumes: ["store:/var/lib/postgresql/data"]
    ports: ["127.0.0.1:5432:5432"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, lazybridge]
      interval: 5s
      start_period: 30s

  worker:
    <<: *product
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: [worker, "pipeline.py:brief"]
    environment:
      <<: *urls
      ANTHROPIC_API_KEY:
      ANTHROPIC_BASE_URL:
      OPENAI_API_KEY:
      OPENAI_BASE_URL:
    deploy: {replicas: 2}
    stop_grace_period: 11m  # a model call may take ten
    healthcheck:
      test: [CMD, lazybridge-worker, status, --json]
      interval: 1m

  flower:
    <<: *product
    pull_policy: never  # the worker's build makes the image
    command: [flower, --address, 0.0.0.0, --port, "5555"]
    environment:
      <<: *urls
      LAZYBRIDGE_FLOWER_AUTH: admin:${FLOWER_PASSWORD:?Set it in deploy/.env}
    ports: ["127.0.0.1:5555:5555"]
    healthcheck:
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:5555/healthcheck')"]
      interval: 30s

volumes:
  store:
