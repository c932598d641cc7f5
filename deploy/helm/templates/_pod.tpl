{{- /* Takes (dict "root" $ "role" api|worker|migration "containerFields" role-specific YAML). */ -}}
{{- define "coteach3d.podTemplate" -}}
{{- $values := .root.Values -}}
{{- $roleValues := get $values .role -}}
{{- $fullName := include "coteach3d.name" .root -}}
{{- $gpuCount := int $roleValues.gpus -}}
{{- $annotations := deepCopy $roleValues.podAnnotations -}}
{{- if not $values.credentials.existingSecret -}}
  {{- /* Credentials are read at startup, so a change must trigger a rollout. */ -}}
  {{- $_ := set $annotations "checksum/credentials" (toJson $values.credentials | sha256sum) -}}
{{- end -}}
{{- $serviceAccountName := $values.serviceAccountName -}}
{{- with $values.serviceAccountAnnotations -}}
  {{- $serviceAccountName = printf "%s-%s" $fullName $.role -}}
  {{- /* An identity webhook reads these when a pod is created, so a change needs a rollout. */ -}}
  {{- $_ := set $annotations "checksum/service-account" (toJson . | sha256sum) -}}
{{- end -}}
{{- $resources := deepCopy $roleValues.resources -}}
{{- $imageTag := $values.image.cpuTag | default (printf "%s-cpu" .root.Chart.AppVersion) -}}
{{- if $gpuCount -}}
  {{- $_ := set $resources "limits" (set ($resources.limits | default dict) $values.gpu.resourceName $gpuCount) -}}
  {{- $imageTag = $values.image.cudaTag | default (printf "%s-cuda" .root.Chart.AppVersion) -}}
{{- end -}}
metadata:
  labels: {{- include "coteach3d.selectorLabels" (list .root .role) | nindent 4 }}
  {{- with $annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- if eq .role "migration" }}
  restartPolicy: Never
  {{- end }}
  # Longer than the API's 5 s preStop delay plus its 20 s shutdown timeout.
  terminationGracePeriodSeconds: 40
  # A Service whose name starts with coteach3d would otherwise set COTEACH3D_* variables.
  enableServiceLinks: false
  automountServiceAccountToken: false
  securityContext: {{ toJson $values.podSecurityContext }}
  {{- with $serviceAccountName }}
  serviceAccountName: {{ quote . }}
  {{- end }}
  {{- with and $gpuCount $values.gpu.runtimeClassName }}
  runtimeClassName: {{ quote . }}
  {{- end }}
  {{- with $values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- range $field := list "nodeSelector" "tolerations" "affinity" }}
  {{- with get $roleValues $field }}
  {{ $field }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  containers:
    - name: {{ .role }}
      image: {{ printf "%s:%s" $values.image.repository $imageTag | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      {{- .containerFields | trim | nindent 6 }}
      env: {{- include "coteach3d.containerEnv" . | trim | nindent 8 }}
      resources: {{ toJson $resources }}
      terminationMessagePolicy: FallbackToLogsOnError
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: data, mountPath: /data}
        - {name: tmp, mountPath: /tmp}
        {{- if eq .role "api" }}
        # Mount the directory: a file mounted by subPath is never updated.
        - {name: keys, mountPath: /etc/coteach3d/keys, readOnly: true}
        {{- else if eq .role "worker" }}
        - {name: shm, mountPath: /dev/shm}
        {{- end }}
        {{- range $values.extraVolumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - {{ set ($roleValues.scratch | default (dict "emptyDir" dict) | deepCopy) "name" "data" | toJson }}
    - {name: tmp, emptyDir: {}}
    {{- if eq .role "api" }}
    - name: keys
      secret:
        secretName: {{ $values.keys.existingSecret | default (printf "%s-keys" $fullName) | quote }}
    {{- else if eq .role "worker" }}
    # Training processes communicate through shared memory; the default 64 MiB is too small.
    - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
    {{- end }}
    {{- range $values.extraVolumes }}
    - {{ toJson . }}
    {{- end }}
{{- end -}}

{{- /* Takes (dict "root" $ "role" api|worker|migration). */ -}}
{{- define "coteach3d.containerEnv" -}}
{{- $values := .root.Values -}}
{{- $roleValues := get $values .role -}}
{{- $gpuCount := int $roleValues.gpus -}}
{{- $env := dict -}}
{{- range $variableName, $value := dict
  "COTEACH3D_DEVICE" (gt $gpuCount 0 | ternary "cuda" "cpu")
  "COTEACH3D_S3_ENDPOINT" $values.s3.endpoint
  "COTEACH3D_S3_PUBLIC_ENDPOINT" $values.s3.publicEndpoint
  "COTEACH3D_S3_BUCKET" $values.s3.bucket
  "COTEACH3D_S3_REGION" $values.s3.region
  "COTEACH3D_S3_SOURCE_BUCKETS" (join "," $values.s3.sourceBuckets)
  "COTEACH3D_TRAINING_PROCESSES" (gt $gpuCount 1 | ternary (toString $gpuCount) "")
  "COTEACH3D_ADMIN_KEYS_FILE" (eq .role "api" | ternary "/etc/coteach3d/keys/admin" "")
  "COTEACH3D_DETECT_KEYS_FILE" (eq .role "api" | ternary "/etc/coteach3d/keys/detect" "")
-}}
  {{- with $value }}{{ $_ := set $env $variableName (dict "value" .) }}{{ end -}}
{{- end -}}

{{- $chartSecretName := printf "%s-%s" (include "coteach3d.name" .root) (eq .role "migration" | ternary "migration" "credentials") -}}
{{- range $variableName, $key := dict
  "COTEACH3D_DATABASE_URL" "databaseUrl"
  "COTEACH3D_BROKER_URL" "brokerUrl"
  "COTEACH3D_S3_ACCESS_KEY" "s3AccessKey"
  "COTEACH3D_S3_SECRET_KEY" "s3SecretKey"
  "COTEACH3D_S3_SESSION_TOKEN" "s3SessionToken"
-}}
  {{- $secretKeyRef := dict "name" ($values.credentials.existingSecret | default $chartSecretName) "key" $key "optional" (hasPrefix "s3" $key) -}}
  {{- $_ := set $env $variableName (dict "valueFrom" (dict "secretKeyRef" $secretKeyRef)) -}}
{{- end -}}

{{- /* PyTorch would start a thread for each core of the node. A limit overrides a request. */ -}}
{{- range $resourceField := list "requests" "limits" -}}
  {{- if dig $resourceField "cpu" "" $roleValues.resources -}}
    {{- $resourceFieldRef := dict "resource" (printf "%s.cpu" $resourceField) "divisor" "1" -}}
    {{- $_ := set $env "OMP_NUM_THREADS" (dict "valueFrom" (dict "resourceFieldRef" $resourceFieldRef)) -}}
  {{- end -}}
{{- end -}}

{{- range $envOverrides := list $values.env $roleValues.env -}}
  {{- range $variableName, $value := $envOverrides -}}
    {{- /* toJson renders 1000000 as an integer; toString would render 1e+06. */ -}}
    {{- $_ := set $env $variableName (dict "value" (kindIs "string" $value | ternary $value (toJson $value))) -}}
  {{- end -}}
{{- end -}}

{{- range $variableName, $entry := $env }}
- {{ set $entry "name" $variableName | toJson }}
{{- end }}
{{- end -}}
