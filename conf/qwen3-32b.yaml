# A small team that shares qwen3:32b on one 24 GB GPU. docs/tuning.md explains the figures.
# Give Ollama OLLAMA_CONTEXT_LENGTH=12288 or less: its default for this card does not fit.

rateLimiting:
  # Any other model: one request every two seconds from each machine.
  global: {rate: 0.5, burst: 3, key: ip}

  models:
    # A request without X-User-ID, or Open WebUI's user header, is counted under its caller.
    - {name: "qwen3:32b", rate: 0.3, burst: 2, key: user_id}

  # Indexing one document takes hundreds of small requests.
  routes:
    - {path: /api/embed, rate: 100, burst: 1000}
    - {path: /api/embeddings, rate: 100, burst: 1000}
    - {path: /v1/embeddings, rate: 100, burst: 1000}
