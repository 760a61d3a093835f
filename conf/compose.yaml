# Open WebUI -> the sidecar -> Ollama. In this folder of a clone: docker compose up --detach
# The variables can be set in a file named .env beside this one. docs/containers.md explains them.
name: ollama-sidecar

services:
  ollama:
    image: ollama/ollama
    # gpus: all    # for NVIDIA
    # It has no published port and a network of its own, so that clients cannot go round the queue.
    networks: [upstream]
    volumes:
      - ollama:/root/.ollama
    restart: unless-stopped

  sidecar:
    build:
      context: ..
      dockerfile: conf/Dockerfile
    hostname: sidecar    # it accepts requests for its own host name
    environment:
      SIDECAR_UPSTREAM: ${SIDECAR_UPSTREAM:-http://ollama:11434}
      SIDECAR_ALLOWED_HOSTS: ${SIDECAR_ALLOWED_HOSTS:-}
      TZ: ${TZ:-UTC}
    ports:
      - ${SIDECAR_PUBLISH:-127.0.0.1:11435}:11435
    networks: [default, upstream]
    volumes:
      # A folder, because a file that is mounted alone goes stale when an editor replaces it.
      - ${SIDECAR_CONFIG_FOLDER:-sidecar-config}:/etc/ollama-sidecar
      - sidecar-state:/var/lib/ollama-sidecar
    depends_on: [ollama]
    stop_grace_period: 90s    # longer than server.drainTimeout
    ulimits:
      core: 0    # a core dump would hold prompts and keys
    read_only: true
    security_opt: [no-new-privileges]
    restart: unless-stopped

  open-webui:
    image: openwebui/open-webui
    environment:
      OLLAMA_BASE_URL: http://sidecar:11435
      ENABLE_FORWARD_USER_INFO_HEADERS: "true"    # so that each user is a caller of their own
    ports:
      # On loopback, because the first person to sign up becomes its administrator.
      - ${WEBUI_PUBLISH:-127.0.0.1:3000}:8080
    volumes:
      - open-webui:/app/backend/data
    depends_on:
      sidecar: {condition: service_healthy}
    restart: unless-stopped

networks:
  upstream:

volumes:
  ollama:
  open-webui:
  sidecar-config:
  sidecar-state:
