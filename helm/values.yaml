# These defaults need four GPUs. Without any, add `--values values-cpu.yaml`. See docs/operating.md.

image:
  registry: "" # such as registry.example.org/pathology; the images are REGISTRY/histoaudit-NAME:TAG
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: [] # names

# For each pod that asks for a GPU, and no other.
gpu:
  resource: nvidia.com/gpu
  runtimeClassName: ""
  nodeSelector: {} # such as {nvidia.com/gpu.present: "true"}; the request alone already finds a GPU node
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# Each of the next eight also takes `nodeSelector`, `tolerations`, `affinity`, `podAnnotations` and `env`, and
#   autoscaling: {minReplicas: 1, maxReplicas: 8, cpuPercent: 80}    # or `metrics`, as in a HorizontalPodAutoscaler
# which then replaces `replicas`. A process takes as many threads as its CPU limit, and runs `parallelCalls` at once.
tiling:
  replicas: 2
  parallelCalls: 2
  resources:
    requests: {cpu: 1, memory: 1Gi}
    limits: {cpu: 2, memory: 4Gi}
training:
  replicas: 1
  gpus: 1
  parallelCalls: 1
  resources:
    requests: {cpu: 2, memory: 8Gi}
    limits: {cpu: 8, memory: 16Gi}
inference:
  replicas: 1
  gpus: 1
  parallelCalls: 2
  resources:
    requests: {cpu: 2, memory: 4Gi}
    limits: {cpu: 8, memory: 12Gi}
attribution:
  replicas: 1
  gpus: 1
  parallelCalls: 2
  resources:
    requests: {cpu: 1, memory: 4Gi}
    limits: {cpu: 4, memory: 8Gi}
segmentation:
  replicas: 1
  gpus: 1
  parallelCalls: 2
  resources:
    requests: {cpu: 1, memory: 4Gi}
    limits: {cpu: 4, memory: 8Gi}
statistics:
  replicas: 1
  parallelCalls: 2
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {cpu: 2, memory: 6Gi}
gateway:
  replicas: 2
  parallelCalls: 4
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {cpu: 2, memory: 2Gi}
  service:
    type: ClusterIP # or LoadBalancer or NodePort. Whatever stands in front must pass TLS through.
    annotations: {}
worker:
  replicas: 1
  parallelCalls: 4 # the calls that a study keeps under way for each replica of a service
  resources:
    requests: {cpu: 500m, memory: 2Gi}
    limits: {cpu: 2, memory: 8Gi}

# Further variables for all eight, such as HISTOAUDIT_REVOKED_CERTIFICATES, as a container's `env`.
env: []

tls:
  hosts: [] # names and addresses by which callers outside the cluster reach the gateway
  renewal: "" # a change issues a new certificate and restarts the pods; by default, the year of the upgrade
  authoritySecret: "" # your own authority, with ca.crt and ca.key, in place of a generated one
  existingSecret: "" # your own service certificate, with ca.crt, tls.crt and tls.key; the cluster then has no authority

s3:
  endpoint: "" # such as https://s3.example.org, in place of the bundled MinIO
  bucket: histoaudit
  prefix: ""
  region: us-east-1
  existingSecret: "" # with s3-access-key and s3-secret-key
  bundled:
    image: quay.io/minio/minio:RELEASE.2025-01-20T14-49-07Z
    storage: {size: 500Gi, className: ""}
    resources:
      requests: {cpu: 500m, memory: 1Gi}
      limits: {cpu: 4, memory: 4Gi}

prefect:
  apiUrl: "" # such as https://prefect.example.org/api, in place of the bundled server and its database
  existingSecret: "" # with prefect-auth, which is USER:PASSWORD
  bundled:
    resources:
      requests: {cpu: 500m, memory: 512Mi}
      limits: {cpu: 2, memory: 2Gi}

postgresql:
  host: "" # in place of the bundled server
  port: 5432
  database: postgres
  user: prefect
  existingSecret: "" # with postgresql-password
  bundled:
    image: postgres:18.6
    storage: {size: 20Gi, className: ""}
    resources:
      requests: {cpu: 250m, memory: 512Mi}
      limits: {cpu: 2, memory: 2Gi}

# Slides and studies that are read in place, with a folder for each tenant. Give one or neither.
archive:
  volume: {} # such as {persistentVolumeClaim: {claimName: slides}}
  url: "" # such as s3://slides, at the store's endpoint and with its keys

# For closed networks: a volume with the folders huggingface/hub and torch/hub. Nothing is then downloaded.
weights:
  volume: {}

# With any model here, TorchServe runs beside each inference replica, and only these models can score slides.
torchserve:
  models: [] # such as [{name: kras, tenant: north}]; they must be registered already
  gpus: 1 # its own: containers cannot share one
  resources:
    requests: {cpu: 1, memory: 4Gi}
    limits: {cpu: 4, memory: 8Gi}

# Runs `histoaudit gc`, which removes what no run, model, upload or operation needs.
gc:
  schedule: "" # such as "0 3 * * 0"; by default never
  tenants: [local]
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {cpu: 1, memory: 4Gi}

networkPolicy:
  enabled: true
  gatewayFrom: [] # peers, as in a NetworkPolicy; by default anyone, who still needs a certificate
  prefectFrom: [] # who may reach Prefect's UI and API, besides `kubectl port-forward`
  metricsFrom: [] # who may reach port 9090
  externalTo: [] # where an external store, Prefect or PostgreSQL is; by default anywhere, on its port
  extraEgress: [] # further rules for every pod, such as for a proxy
