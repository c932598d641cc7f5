{{- define "coteach3d.credentialsData" }}
{{- range $key, $value := omit .Values.credentials "existingSecret" }}
{{ $key }}: {{ b64enc $value | quote }}
{{- end }}
{{- end }}
{{- if not .Values.credentials.existingSecret }}
apiVersion: v1
kind: Secret
metadata: {{- include "coteach3d.metadata" (list . "credentials") | nindent 2 }}
data: {{- include "coteach3d.credentialsData" . | nindent 2 }}
{{- end }}
{{- if not .Values.keys.existingSecret }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "coteach3d.metadata" (list . "keys") | nindent 2 }}
data:
  admin: {{ join "\n" .Values.keys.admin | b64enc | quote }}
  detect: {{ join "\n" .Values.keys.detect | b64enc | quote }}
{{- end }}
