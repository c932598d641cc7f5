{{- define "coteach3d.workerContainerFields" }}
args: [worker]
startupProbe:
  exec: {command: [worker-is-alive]}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 300
livenessProbe:
  exec: {command: [worker-is-alive]}
  periodSeconds: 20
  timeoutSeconds: 10
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "coteach3d.metadata" (list . "worker") | nindent 2 }}
spec:
  {{- if not (kindIs "invalid" .Values.worker.replicas) }}
  replicas: {{ .Values.worker.replicas }}
  {{- end }}
  selector:
    matchLabels: {{- include "coteach3d.selectorLabels" (list . "worker") | nindent 6 }}
  strategy:
    # The old pod releases its job and its GPUs first; the new one resumes from the checkpoint.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template: {{- include "coteach3d.podTemplate" (dict "root" . "role" "worker" "containerFields" (include "coteach3d.workerContainerFields" .)) | nindent 4 }}
