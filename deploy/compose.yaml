# The whole stack on one machine. Run ./make-secrets first; see docs/containers.md.
# Choose one profile: cpu, gpu, torchserve or torchserve-gpu.
name: histoaudit

x-confined: &confined
  init: true
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  restart: unless-stopped
  networks: [inside]

x-build: &build
  context: ..
  dockerfile: deploy/Dockerfile
  args:
    TORCH_BACKEND: ${TORCH_BACKEND:-}

x-settings: &settings
  HISTOAUDIT_STORE: s3://histoaudit
  HISTOAUDIT_S3_ENDPOINT: http://minio:9000
  HISTOAUDIT_S3_ACCESS_KEY: histoaudit
  HISTOAUDIT_S3_SECRET_KEY: ${MINIO_PASSWORD:?run deploy/make-secrets}
  HISTOAUDIT_TLS_DIR: /tls
  HISTOAUDIT_REVOKED_CERTIFICATES: ${REVOKED_CERTIFICATES:-}

x-prefect-client: &prefect-client
  PREFECT_API_URL: http://prefect:4200/api
  PREFECT_API_AUTH_STRING: &prefect-auth admin:${PREFECT_PASSWORD:?run deploy/make-secrets}

x-mounts:
  - &scratch /tmp # on disk, since it holds copies of slides
  - &tls ./secrets/service:/tls:ro
  - &archive ${ARCHIVE:-./archive}:/archive:ro

x-service: &service
  <<: *confined
  environment: *settings
  volumes: [*scratch, *tls]
  stop_grace_period: 40s # 20 s for the calls under way, and time to hand back the rest
  depends_on:
    minio: {condition: service_healthy}

# A GPU that is missing is then an error, and not a slow run.
x-on-gpu: &on-gpu
  environment: {<<: *settings, HISTOAUDIT_DEVICE: cuda}
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: 1, capabilities: [gpu]}

services:
  gateway:
    <<: *service
    build: {<<: *build, target: gateway}
    environment: {<<: [*settings, *prefect-client], HISTOAUDIT_ARCHIVE: /archive}
    volumes: [*scratch, *tls, *archive]
    networks: [inside, outside]
    ports: ["127.0.0.1:${GATEWAY_PORT:-50051}:50051"]

  worker:
    <<: *service
    build: {<<: *build, target: worker}
    environment:
      <<: [*settings, *prefect-client]
      HISTOAUDIT_ARCHIVE: /archive
      HISTOAUDIT_TILING_ADDRESS: tiling:50051
      HISTOAUDIT_TRAINING_ADDRESS: training:50051
      HISTOAUDIT_INFERENCE_ADDRESS: inference:50051
      HISTOAUDIT_ATTRIBUTION_ADDRESS: attribution:50051
      HISTOAUDIT_SEGMENTATION_ADDRESS: segmentation:50051
      HISTOAUDIT_STATISTICS_ADDRESS: statistics:50051
    volumes: [*scratch, *tls, *archive]
    networks: [inside, outside] # it fetches the starting weights
    depends_on:
      minio: {condition: service_healthy}
      prefect: {condition: service_healthy}

  tiling:
    <<: *service
    build: {<<: *build, target: tiling}
    environment: {<<: *settings, HISTOAUDIT_ARCHIVE: /archive}
    volumes: [*scratch, *tls, *archive]

  statistics:
    <<: *service
    build: {<<: *build, target: statistics}

  training: &training
    <<: *service
    build: {<<: *build, target: training}
    profiles: [cpu, torchserve]

  attribution: &attribution
    <<: *service
    build: {<<: *build, target: attribution}
    profiles: [cpu, torchserve]

  segmentation: &segmentation
    <<: *service
    build: {<<: *build, target: segmentation}
    profiles: [cpu, torchserve]

  inference: &inference
    <<: *service
    build: {<<: *build, target: inference}
    profiles: [cpu]

  training-gpu:
    <<: [*on-gpu, *training]
    profiles: [gpu, torchserve-gpu]
    networks: {inside: {aliases: [training]}}

  attribution-gpu:
    <<: [*on-gpu, *attribution]
    profiles: [gpu, torchserve-gpu]
    networks: {inside: {aliases: [attribution]}}

  segmentation-gpu:
    <<: [*on-gpu, *segmentation]
    profiles: [gpu, torchserve-gpu]
    networks: {inside: {aliases: [segmentation]}}

  inference-gpu:
    <<: [*on-gpu, *inference]
    profiles: [gpu]
    networks: {inside: {aliases: [inference]}}

  # TorchServe listens on loopback only, so inference joins its network and is reached under its alias.
  torchserve: &torchserve
    <<: *confined
    build: {<<: *build, target: torchserve}
    profiles: [torchserve]
    volumes: [*scratch, torchserve:/torchserve]
    networks: {inside: {aliases: [inference]}}

  inference-torchserve: &inference-torchserve
    <<: *inference
    profiles: [torchserve]
    environment: {<<: *settings, HISTOAUDIT_TORCHSERVE: /torchserve}
    volumes: [*scratch, *tls, torchserve:/torchserve:ro]
    networks: []
    network_mode: service:torchserve

  torchserve-gpu:
    <<: [*on-gpu, *torchserve]
    profiles: [torchserve-gpu]
    environment: {HISTOAUDIT_DEVICE: cuda}

  inference-torchserve-gpu:
    <<: [*on-gpu, *inference-torchserve]
    profiles: [torchserve-gpu]
    environment: {<<: *settings, HISTOAUDIT_TORCHSERVE: /torchserve, HISTOAUDIT_DEVICE: cuda}
    network_mode: service:torchserve-gpu

  # docker compose run --rm export MODEL
  export:
    <<: *service
    build: {<<: *build, target: torchserve}
    profiles: [export]
    entrypoint: [histoaudit, models, export, --out, /torchserve]
    volumes: [*scratch, torchserve:/torchserve]
    restart: "no"

  prefect:
    <<: *confined
    build: {<<: *build, target: prefect}
    environment:
      PREFECT_SERVER_API_AUTH_STRING: *prefect-auth
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect:${POSTGRES_PASSWORD}@postgresql/prefect
    volumes: [*scratch]
    networks: [inside, outside]
    ports: ["127.0.0.1:${PREFECT_PORT:-4200}:4200"]
    depends_on:
      postgresql: {condition: service_healthy}

  postgresql:
    <<: *confined
    image: postgres:18.6
    user: postgres
    environment:
      POSTGRES_USER: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run deploy/make-secrets}
    volumes: [postgresql:/var/lib/postgresql]
    tmpfs: [/tmp, /var/run/postgresql]
    healthcheck: # by TCP, which is closed while the database is first made
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, prefect]
      interval: 5s
      start_period: 60s

  minio:
    <<: *confined
    image: quay.io/minio/minio:RELEASE.2025-01-20T14-49-07Z
    entrypoint: [sh, -c, mkdir -p /data/histoaudit && exec minio server /data --quiet] # a bucket is a folder
    environment:
      HOME: /tmp
      MINIO_ROOT_USER: histoaudit
      MINIO_ROOT_PASSWORD: ${MINIO_PASSWORD}
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
      MINIO_CALLHOME_ENABLE: "off"
    volumes: [minio:/data]
    tmpfs: [/tmp]
    healthcheck:
      test: [CMD, mc, ready, local]
      interval: 5s
      start_period: 60s

networks:
  inside: {internal: true}
  outside: {}

volumes:
  minio: {}
  postgresql: {}
  torchserve: {}
