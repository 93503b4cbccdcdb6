# `docker compose up` serves on a GPU, and `docker compose up cpu` without one. Both need TYPICA_API_KEY.
name: typica

x-server: &server
  build:
    context: .
    args:
      CUDA: ${CUDA:-13} # 12 for a driver older than 580
  image: typica
  pull_policy: build
  ports:
    - "${PORT:-8000}:${TYPICA_PORT:-8000}"
  volumes:
    - models:/models
    - kernels:/kernels
  restart: unless-stopped
  stop_grace_period: 70s # longer than --drain-seconds
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local # rotates, which the default does not

x-environment: &environment
  TYPICA_API_KEY: ${TYPICA_API_KEY:?set it to the key that clients must send}
  TYPICA_HOST: ${TYPICA_HOST:-0.0.0.0}
  TYPICA_PORT: ${TYPICA_PORT:-8000}
  HF_TOKEN: ${HF_TOKEN:-}
  # Each of these is passed on if it is set, in the shell or in .env.
  OMP_NUM_THREADS:
  TYPICA_TOKENIZER:
  TYPICA_DTYPE:
  TYPICA_QUANTIZATION:
  TYPICA_MAX_NUM_SEQS:
  TYPICA_MAX_STEP_TOKENS:
  TYPICA_KV_CACHE_GB:
  TYPICA_KV_CACHE_DTYPE:
  TYPICA_GPU_MEMORY_UTILIZATION:
  TYPICA_KERNELS:
  TYPICA_GRAPHS:
  TYPICA_LOAD_FORMAT:
  TYPICA_SERVED_MODEL_NAME:
  TYPICA_CHAT_TEMPLATE:
  TYPICA_PRESETS:
  TYPICA_NO_AUTH:
  TYPICA_CORS_ORIGIN:
  TYPICA_ALLOWED_HOST:
  TYPICA_DRAIN_SECONDS:
  TYPICA_MAX_BODY_MB:
  TYPICA_MAX_JSON_DEPTH:
  TYPICA_MAX_JSON_VALUES:
  TYPICA_MAX_JSON_MEMBERS:
  TYPICA_MAX_CHOICES:
  TYPICA_MAX_PHRASES:
  TYPICA_MAX_PHRASE_LENGTH:
  TYPICA_MAX_GRAMMAR_KB:
  TYPICA_MAX_TOKENIZE_TOKENS:
  TYPICA_MAX_ANALYZE_TOKENS:
  TYPICA_MAX_WAITING:
  TYPICA_MAX_CLIENT_MEMORY_MB:
  TYPICA_MAX_UNREAD_TOKENS:
  TYPICA_CLIENT_TIMEOUT_SECONDS:

services:
  gpu:
    <<: *server
    environment:
      <<: *environment
      TYPICA_MODEL: ${TYPICA_MODEL:-Qwen/Qwen3-4B-Instruct-2507}
      TYPICA_MAX_MODEL_LEN: ${TYPICA_MAX_MODEL_LEN-16384}
      TYPICA_DEVICE: ${TYPICA_DEVICE:-cuda} # fail, and do not crawl on the CPU, if the GPU cannot be reached
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  cpu:
    <<: *server
    profiles: [cpu]
    environment:
      <<: *environment
      TYPICA_MODEL: ${TYPICA_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      TYPICA_MAX_MODEL_LEN: ${TYPICA_MAX_MODEL_LEN:-}
      TYPICA_DEVICE: ${TYPICA_DEVICE:-cpu}

volumes:
  models:
  kernels:
