{{- with .Values.serviceAccountAnnotations }}
{{- range $role := list "api" "worker" "migration" }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "coteach3d.metadata" (list $ $role) | nindent 2 }}
  annotations:
    {{- toYaml $.Values.serviceAccountAnnotations | nindent 4 }}
    {{- if eq $role "migration" }}
    # The release's other objects are missing or stale until the migration hook has run.
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
    {{- end }}
{{- end }}
{{- end }}
