apiVersion: v1
kind: Service
metadata: {{- include "coteach3d.metadata" (list . "api") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "coteach3d.selectorLabels" (list . "api") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
{{- with .Values.ingress }}
{{- if .host }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{- include "coteach3d.metadata" (list $ "api") | nindent 2 }}
  {{- with .annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - {hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecret }}}
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ include "coteach3d.name" $ }}-api, port: {name: http}}
{{- end }}
{{- end }}
