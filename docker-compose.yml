# deploy/make-env && docker compose up --build --wait
name: coteach3d

x-storage: &storage
  COTEACH3D_DATABASE_URL: postgresql://coteach3d@postgres:5432/coteach3d
  PGPASSWORD: &postgres-password ${POSTGRES_PASSWORD:?run deploy/make-env}
  COTEACH3D_BROKER_URL: redis://:${REDIS_PASSWORD:?run deploy/make-env}@redis:6379/0
  COTEACH3D_S3_ENDPOINT: http://s3:9000
  COTEACH3D_S3_ACCESS_KEY: &s3-access-key coteach3d
  COTEACH3D_S3_SECRET_KEY: &s3-secret-key ${S3_SECRET_KEY:?run deploy/make-env}

x-callers: &callers
  COTEACH3D_ADMIN_KEYS: ${COTEACH3D_ADMIN_KEYS:?run deploy/make-env}
  COTEACH3D_DETECT_KEYS: ${COTEACH3D_DETECT_KEYS:-}
  COTEACH3D_S3_PUBLIC_ENDPOINT: ${COTEACH3D_S3_PUBLIC_ENDPOINT:-http://127.0.0.1:${S3_PORT:-9000}}

x-service: &service
  restart: unless-stopped
  security_opt: [no-new-privileges:true]
  logging: {driver: local}  # rotated, unlike the default

x-coteach3d: &coteach3d
  <<: *service
  build: {context: ., dockerfile: deploy/docker/Dockerfile}
  read_only: true
  cap_drop: [ALL]
  volumes: [/data, /tmp]  # scratch space, on disk since a dataset may outgrow memory
  depends_on:
    migrate: {condition: service_completed_successfully}

x-api: &api
  <<: *coteach3d
  command: [serve, --no-worker]
  stop_grace_period: 30s
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - |
        import http.client, os
        api = http.client.HTTPConnection("127.0.0.1", int(os.getenv("COTEACH3D_PORT", 8000)))
        api.request("GET", "/readyz")
        raise SystemExit(api.getresponse().status != 200)
    interval: 5s
    timeout: 5s
    start_period: 5m

x-worker: &worker
  <<: *coteach3d
  command: [worker]
  stop_grace_period: 30s
  shm_size: 1gb
  healthcheck:
    test: [CMD, worker-is-alive]
    interval: 5s
    timeout: 5s
    start_period: 5m

x-cuda: &cuda
  profiles: [gpu]
  build: {context: ., dockerfile: deploy/docker/Dockerfile, args: {DEVICE: cuda}}

services:
  api:
    <<: *api
    environment:
      <<: [*storage, *callers]
    ports: ["${LISTEN_ADDRESS:-127.0.0.1}:${API_PORT:-8000}:8000"]

  worker:
    <<: *worker
    environment: *storage
    deploy:
      replicas: ${CPU_WORKERS:-1}

  api-gpu:
    <<: [*cuda, *api]
    environment:
      <<: [*storage, *callers]
      COTEACH3D_DEVICE: cuda
    ports: ["${LISTEN_ADDRESS:-127.0.0.1}:${GPU_API_PORT:-8001}:8000"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  worker-gpu:
    <<: [*cuda, *worker]
    environment:
      <<: *storage
      COTEACH3D_DEVICE: cuda
      COTEACH3D_TRAINING_PROCESSES: ${TRAINING_GPUS:-1}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: "${TRAINING_GPUS:-1}", capabilities: [gpu]}]

  migrate:
    <<: *coteach3d
    command: [migrate]
    restart: "no"
    environment: *storage
    depends_on: [postgres, redis, s3]  # it waits for them to answer

  postgres:
    <<: *service
    image: postgres:18-alpine
    environment:
      POSTGRES_USER: coteach3d
      POSTGRES_PASSWORD: *postgres-password
    volumes: [postgres:/var/lib/postgresql]

  # Messages only wake workers up, so nothing is saved.
  redis:
    <<: *service
    image: redis:8-alpine
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?run deploy/make-env}"]

  # Silo is the maintained fork of MinIO, whose own images are no longer published.
  s3:
    <<: *service
    image: pgsty/silo:RELEASE.2026-11-12T00-00-00Z
    command: [server, /data]
    environment:
      MINIO_ROOT_USER: *s3-access-key
      MINIO_ROOT_PASSWORD: *s3-secret-key
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    volumes: [s3:/data]
    ports: ["${LISTEN_ADDRESS:-127.0.0.1}:${S3_PORT:-9000}:9000"]

volumes:
  postgres:
  s3:
