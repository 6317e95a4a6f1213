# REDIS_PASSWORD=$(openssl rand -hex 16) docker compose up            workers on this node's GPUs
# REDIS_PASSWORD=... docker compose --profile cpu up worker-cpu        without a GPU
# ROLLQ_STORE=s3://rollq REDIS_PASSWORD=... docker compose --profile store up        with an S3 server
# ROLLQ_API_KEY=... REDIS_PASSWORD=... docker compose --profile gateway up           with the gateway
# docs/fleet.md lists the variables.

x-store-keys: &store-keys
  AWS_ACCESS_KEY_ID: ${STORE_KEY:-rollq}
  AWS_SECRET_ACCESS_KEY: ${STORE_SECRET:-${REDIS_PASSWORD}}

x-queue: &queue
  ROLLQ_REDIS: redis://:${REDIS_PASSWORD:?set REDIS_PASSWORD to letters and digits}@redis:6379
  ROLLQ_QUEUE: ${ROLLQ_QUEUE:-default}
  AWS_ENDPOINT_URL: ${STORE_ENDPOINT:-http://store:8333}

x-worker: &worker
  init: true
  restart: unless-stopped
  # Longer than ROLLQ_GRACE, so that there is time for the handover.
  stop_grace_period: 45s
  shm_size: 16gb
  depends_on:
    redis:
      condition: service_healthy
    store:
      condition: service_healthy
      required: false
  environment:
    <<: [*queue, *store-keys]
    ROLLQ_STORE: ${ROLLQ_STORE:-}
    ROLLQ_MODEL: ${ROLLQ_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    ROLLQ_REPLICAS: ${ROLLQ_REPLICAS:-1}
    ROLLQ_ENGINE_ARGS: ${ROLLQ_ENGINE_ARGS:-}
    ROLLQ_WEIGHTS_DIR: /weights
    HF_TOKEN: ${HF_TOKEN:-}
  volumes:
    - models:/root/.cache/huggingface
    - compiled:/root/.cache/vllm
    - weights:/weights
    - ${CHECKPOINTS:-./checkpoints}:/checkpoints:ro
  healthcheck:
    test: [CMD, arq, rollq_worker.WorkerSettings, --check]
    interval: 15s
    timeout: 10s
    start_period: 30m

services:
  redis:
    image: redis:8
    restart: unless-stopped
    command:
      - redis-server
      - --requirepass
      - ${REDIS_PASSWORD:?set REDIS_PASSWORD to letters and digits}
      - --appendonly
      - "yes"
      - --appendfsync
      - everysec
      - --maxmemory
      - ${REDIS_MAXMEMORY:-8gb}
      - --maxmemory-policy
      - noeviction
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    ports:
      - 127.0.0.1:6379:6379
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 5s
      retries: 60

  store:
    image: chrislusf/seaweedfs:4.18
    profiles: [store]
    restart: unless-stopped
    command: [server, -s3, -dir=/data, -ip.bind=0.0.0.0, -volume.max=0, -master.volumeSizeLimitMB=2000, -master.telemetry=false]
    environment: *store-keys
    ports:
      - 127.0.0.1:8333:8333
    volumes:
      - store:/data
    healthcheck:
      test: [CMD, wget, -qO-, "http://127.0.0.1:8333/healthz"]
      interval: 5s
      retries: 60

  # Compose gives every copy of a service the same GPUs, so scale on a node with ROLLQ_REPLICAS.
  worker:
    <<: *worker
    build: .
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  worker-cpu:
    <<: *worker
    profiles: [cpu]
    cap_add: [SYS_NICE]
    build:
      context: .
      args:
        VLLM_IMAGE: vllm/vllm-openai-cpu:v0.30.0

  gateway:
    profiles: [gateway]
    build: .
    entrypoint: [rollq, gateway]
    command: [--host, 0.0.0.0, --port, "8000", --timeout, "600"]
    init: true
    restart: unless-stopped
    # Longer than --timeout, so that the requests in flight can finish.
    stop_grace_period: 615s
    depends_on:
      redis:
        condition: service_healthy
    environment:
      <<: [*queue, *store-keys]
      # The gateway refuses to start without it. With `:?`, Compose would demand it for every other profile too.
      ROLLQ_API_KEY: ${ROLLQ_API_KEY:-}
    ports:
      - 127.0.0.1:8000:8000
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz')"]
      interval: 15s
      timeout: 10s
      start_period: 1m

volumes:
  redis:
  store:
  models:
  compiled:
  weights:
