image:
  repository: ""  # required: where you pushed the images
  cpuTag: ""  # for pods with no GPU; default APP_VERSION-cpu
  cudaTag: ""  # default APP_VERSION-cuda
  pullPolicy: IfNotPresent
  pullSecrets: []  # names

# PostgreSQL, Redis and S3 are yours to provide.
s3:
  endpoint: ""  # required: http(s)://host:port
  publicEndpoint: ""  # how callers reach it, if not by `endpoint`
  bucket: coteach3d
  region: ""  # default: that of the endpoint or of the bucket
  sourceBuckets: []  # further buckets that jobs may read datasets from

# Required: either a Secret that holds the entries below, under these names, or their values.
credentials:
  existingSecret: ""
  databaseUrl: ""  # postgresql://user:password@host:5432/database
  brokerUrl: ""  # redis://:password@host:6379/0
  # Optional. Without keys, the pods use the IAM role of their service account or of their node.
  s3AccessKey: ""
  s3SecretKey: ""
  s3SessionToken: ""  # for temporary keys

# Required: either a Secret that holds `admin` and `detect` (one key a line; `detect` may be
# empty), or the keys themselves. A change reaches running pods without a restart.
keys:
  existingSecret: ""
  admin: []
  detect: []

api:
  replicas: 2  # null leaves the number to an autoscaler
  gpus: 0  # 0 or 1
  resources:
    requests: {cpu: 2, memory: 2Gi}
    # Large scans are admitted against this limit. Each million points needs about 0.1 GB.
    limits: {memory: 8Gi}
  env: {}
  scratch: {}  # the volume for /data: `emptyDir` (the default) or `ephemeral`
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

worker:
  replicas: 1
  gpus: 0  # a job uses all of its worker's
  resources:
    requests: {cpu: 2, memory: 4Gi}
  env: {}
  scratch: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

migration:
  resources:
    requests: {cpu: 250m, memory: 512Mi}
  env: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

# The CUDA image needs NVIDIA driver 580 or later on the node.
gpu:
  resourceName: nvidia.com/gpu
  runtimeClassName: ""  # given only to pods with a GPU

# For every pod. `env` maps names to values; a pod's own `env` overrides it.
env: {}
extraVolumes: []
extraVolumeMounts: []
serviceAccountName: ""  # an existing service account
# If not empty, the chart creates the service accounts NAME-api, NAME-worker and NAME-migration with
# these annotations, such as eks.amazonaws.com/role-arn. NAME is the prefix of the chart's objects.
serviceAccountAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}

service:
  type: ClusterIP
  port: 8000
  annotations: {}

ingress:
  host: ""  # none without it
  className: ""
  tlsSecret: ""
  annotations: {}
