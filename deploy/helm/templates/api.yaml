{{- define "coteach3d.apiContainerFields" }}
args: [serve, --no-worker]
ports:
  - {name: http, containerPort: 8000}
# Allows time to recompile the kernels on a node whose CPU differs from the build host's.
startupProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 300
readinessProbe:
  httpGet: {path: /readyz, port: http}
  periodSeconds: 5
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /healthz, port: http}
  timeoutSeconds: 5
  failureThreshold: 6
# Requests arrive until the endpoint removal has propagated to every node.
lifecycle:
  preStop:
    exec: {command: [sleep, "5"]}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "coteach3d.metadata" (list . "api") | nindent 2 }}
spec:
  {{- if not (kindIs "invalid" .Values.api.replicas) }}
  replicas: {{ .Values.api.replicas }}
  {{- end }}
  selector:
    matchLabels: {{- include "coteach3d.selectorLabels" (list . "api") | nindent 6 }}
  strategy:
    {{- if int .Values.api.gpus }}
    # The new pod may need the old one's GPU.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- else }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  template: {{- include "coteach3d.podTemplate" (dict "root" . "role" "api" "containerFields" (include "coteach3d.apiContainerFields" .)) | nindent 4 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "coteach3d.metadata" (list . "api") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "coteach3d.selectorLabels" (list . "api") | nindent 6 }}
