{{- /* Checked here rather than in the schema, whose messages would include the secret value. */ -}}
{{- with .Values.credentials }}
  {{- $existingSecret := .existingSecret }}
  {{- range $key, $value := dict "databaseUrl" .databaseUrl "brokerUrl" .brokerUrl }}
    {{- if eq (empty $value) (empty $existingSecret) }}
      {{- fail (printf "set exactly one of credentials.%s and credentials.existingSecret" $key) }}
    {{- end }}
  {{- end }}
  {{- if and $existingSecret (or .s3AccessKey .s3SecretKey .s3SessionToken) }}
    {{- fail "credentials.s3AccessKey, s3SecretKey and s3SessionToken cannot be set together with credentials.existingSecret" }}
  {{- end }}
  {{- if ne (empty .s3AccessKey) (empty .s3SecretKey) }}
    {{- fail "set both credentials.s3AccessKey and credentials.s3SecretKey, or neither" }}
  {{- end }}
  {{- if and .s3SessionToken (not .s3AccessKey) }}
    {{- fail "credentials.s3SessionToken needs credentials.s3AccessKey and credentials.s3SecretKey" }}
  {{- end }}
  {{- if not (or $existingSecret (regexMatch "^postgres(ql)?://" .databaseUrl)) }}
    {{- fail "credentials.databaseUrl must start with postgresql://" }}
  {{- end }}
  {{- if not (or $existingSecret (regexMatch "^rediss?://" .brokerUrl)) }}
    {{- fail "credentials.brokerUrl must start with redis:// or rediss://" }}
  {{- end }}
{{- end }}
{{- if and .Values.serviceAccountName .Values.serviceAccountAnnotations }}
  {{- fail "serviceAccountAnnotations cannot be set together with serviceAccountName; annotate the existing service account instead" }}
{{- end }}
{{- with .Values.keys }}
  {{- if eq (empty .admin) (empty .existingSecret) }}
    {{- fail "set exactly one of keys.admin and keys.existingSecret" }}
  {{- end }}
  {{- if and .detect .existingSecret }}
    {{- fail "keys.detect cannot be set together with keys.existingSecret" }}
  {{- end }}
  {{- range concat .admin .detect }}
    {{- if not (regexMatch "^[!-+\\--~]{16,}$" .) }}
      {{- fail "each of keys.admin and keys.detect needs 16 or more ASCII characters, with no space or comma" }}
    {{- end }}
  {{- end }}
{{- end }}
{{- range $role := list "api" "worker" "migration" }}
  {{- range (get $.Values $role).resources }}
    {{- if hasKey . $.Values.gpu.resourceName }}
      {{- fail (printf "%s.resources requests a GPU; set api.gpus or worker.gpus instead, which also select the image, the device and the rollout strategy" $role) }}
    {{- end }}
  {{- end }}
{{- end }}
