{{- if not .Values.credentials.existingSecret }}
# A copy for the hook: the release's Secret is missing or stale until the hook has run.
apiVersion: v1
kind: Secret
metadata: {{- include "coteach3d.metadata" (list . "migration") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
data: {{- include "coteach3d.credentialsData" . | nindent 2 }}
---
{{- end }}
apiVersion: batch/v1
kind: Job
metadata: {{- include "coteach3d.metadata" (list . "migration") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    # A failed Job is retained for its log.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 1
  template: {{- include "coteach3d.podTemplate" (dict "root" . "role" "migration" "containerFields" "args: [migrate]") | nindent 4 }}
