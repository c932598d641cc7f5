{{- /* Truncated to 53 characters, so that the API Service name fits the limit of 63. */ -}}
{{- define "coteach3d.name" -}}
{{- $fullName := contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) -}}
{{- $fullName | trunc 53 | trimSuffix "-" -}}
{{- end -}}

{{- /* Takes (list $ component). */ -}}
{{- define "coteach3d.selectorLabels" -}}
{{- $root := first . -}}
app.kubernetes.io/name: {{ $root.Chart.Name }}
app.kubernetes.io/instance: {{ $root.Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- /* Takes (list $ component). */ -}}
{{- define "coteach3d.metadata" -}}
{{- $root := first . -}}
name: {{ include "coteach3d.name" $root }}-{{ last . }}
labels:
  {{- include "coteach3d.selectorLabels" . | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end -}}
