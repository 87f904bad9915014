# MinerU's API on port 8000. See docs/mineru.md.
#   docker compose --profile in-process up
#   docker compose --profile client-server up
name: mineru

x-service: &service
  build:
    context: .
    # Each is taken from the environment, or from a file .env beside this one.
    args:
      - APT_MIRROR
      - BASE_IMAGE
      - HF_ENDPOINT
      - MODEL_SOURCE
      - PIP_INDEX_URL
      - PIP_TRUSTED_HOST
      - SMALL_BACKEND
  ipc: host
  restart: unless-stopped
  # The check and the timings of the kernels, and the compiled model.
  volumes: ["vllm-cache:/root/.cache/vllm"]
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            device_ids: ["${GPU:-0}"]
            capabilities: [gpu]

# The first start checks the kernels and compiles the model.
x-patience: &patience
  start_period: 15m
  interval: 15s

x-api: &api
  <<: *service
  # The API asks for no key, so other machines reach it only on request.
  ports: ["${API_ADDRESS:-127.0.0.1}:${API_PORT:-8000}:8000"]
  healthcheck:
    <<: *patience
    test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8000/v1/health"]

volumes:
  vllm-cache:

services:
  api:
    <<: *api
    profiles: [in-process]
    command: api-server --host 0.0.0.0 --port 8000 --preload-models

  vlm-server:
    <<: *service
    profiles: [client-server]
    # The rest of the card is for the client's layout, OCR and formula models.
    command: >-
      vlm-server --engine vllm --host 0.0.0.0 --port 30000
      --gpu-memory-utilization 0.7
      --logits-processors mineru_vl_utils:MinerULogitsProcessor
    healthcheck:
      <<: *patience
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:30000/health"]

  api-client:
    <<: *api
    profiles: [client-server]
    command: >-
      api-server --host 0.0.0.0 --port 8000 --preload-models
      --vlm-server-url http://vlm-server:30000
    depends_on:
      vlm-server:
        condition: service_healthy
