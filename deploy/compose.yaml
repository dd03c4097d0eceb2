# VIGIL_API_KEY=... VIGIL_ADMIN_KEY=... docker compose -f deploy/compose.yaml up --build
services:
  vigil:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    image: vigil
    command:
      - --conf=conf/epd.toml
      - --host=0.0.0.0
      - --set=admin.host=0.0.0.0
      - --set=log.incident_dir=/cache/incidents
    environment:
      VIGIL_API_KEY: ${VIGIL_API_KEY:?set it to the key that clients will send}
      VIGIL_ADMIN_KEY: ${VIGIL_ADMIN_KEY:?set it to a key for the status page}
    ports:
      - "8000:8000"
      - "127.0.0.1:8001:8001"
    volumes:
      - cache:/cache
    restart: unless-stopped
    # Longer than the drain. Docker's own 10 s would cut requests short.
    stop_grace_period: 60s

volumes:
  cache:
