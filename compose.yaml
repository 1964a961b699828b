# docker compose up --build --wait     a dispatcher and two workers
# docker compose run --rm example      trains a model from them
# docs/deployment.md lists the variables.
name: dataset-service

# Under sudo, `~` below is root's home, and the token would not be that of your scripts.
x-under-sudo: ${SUDO_USER:+${XDG_CONFIG_HOME:?sudo hides your home, where your token is. Run `echo XDG_CONFIG_HOME=$$HOME/.config >> .env` without sudo, then try again}}

x-build-arguments: &build-arguments
  PYTHON_VERSION: ${PYTHON_VERSION:-3.11}
  EXTRAS: ${DATASET_SERVICE_EXTRAS:-}
  PACKAGES: ${DATASET_SERVICE_PACKAGES:-}

x-container: &container
  build:
    context: .
    args: *build-arguments
  user: ${DATASET_SERVICE_USER:-1000:1000}
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-environment: &environment
  DATASET_SERVICE_TOKEN_FILE: /secret/token

x-health: &health
  interval: 5s
  timeout: 5s
  retries: 3
  start_period: 30s

services:
  # Runs once. It hands the containers the token that your own scripts use, and makes it if there is none.
  token:
    <<: *container
    user: "0:0"
    cap_add: [CHOWN, SETGID, SETUID]
    network_mode: none
    command: [python, /app/share_token.py, /host/config, /host/compose.yaml, /secret/token]
    environment:
      DATASET_SERVICE_TOKEN: ${DATASET_SERVICE_TOKEN:-}
    volumes:
      - ${XDG_CONFIG_HOME:-~/.config}:/host/config
      - ./compose.yaml:/host/compose.yaml:ro
      - secret:/secret

  dispatcher:
    <<: *container
    command: [dataset-dispatcher, --host=0.0.0.0, --plaintext, --port=5050, --work-dir=/state]
    environment:
      <<: *environment
      # The same inside as outside, so that `dataset-client dashboard` prints a link that works.
      DATASET_SERVICE_HTTP_PORT: ${DATASET_SERVICE_HTTP_PORT:-5051}
    ports:
      - 127.0.0.1:${DATASET_SERVICE_PORT:-5050}:5050
      - 127.0.0.1:${DATASET_SERVICE_HTTP_PORT:-5051}:${DATASET_SERVICE_HTTP_PORT:-5051}
    volumes:
      - secret:/secret:ro
      - state:/state
    healthcheck:
      <<: *health
      test: [CMD, python, -m, dataset_core.health, "127.0.0.1:5050"]
    depends_on:
      token:
        condition: service_completed_successfully
    restart: unless-stopped

  # Each advertises its container's address. A host that cannot reach those reads through the dispatcher.
  worker:
    <<: *container
    command: [dataset-worker, "--dispatcher=dispatcher:5050", --host=0.0.0.0, --plaintext, --port=5060]
    environment:
      <<: *environment
      DATASET_SERVICE_PROCESSES: ${DATASET_SERVICE_PROCESSES:-2}
    volumes:
      - secret:/secret:ro
      - example:/example:ro
      # At the same path as on the host, so that a script's file names mean the same here.
      - ${DATASET_SERVICE_DATA:-${PWD:?set DATASET_SERVICE_DATA in .env to the folder of your data}}:${DATASET_SERVICE_DATA:-${PWD}}:${DATASET_SERVICE_DATA_MODE:-ro}
    healthcheck:
      <<: *health
      test: [CMD, python, -m, dataset_core.health, --ready, "127.0.0.1:5060"]
    depends_on:
      dispatcher:
        condition: service_healthy
    deploy:
      replicas: ${DATASET_SERVICE_WORKERS:-2}
    stop_grace_period: 15s
    restart: unless-stopped

  example:
    <<: *container
    profiles: [example]
    build:
      context: .
      args:
        <<: *build-arguments
        EXTRAS: examples
    command: [python, /app/digits.py, --data=/example]
    environment:
      <<: *environment
      DATASET_SERVICE_ADDRESS: dispatcher:5050
    volumes:
      - secret:/secret:ro
      - example:/example
    depends_on:
      worker:
        condition: service_healthy

volumes:
  example:
  secret:
  state:
