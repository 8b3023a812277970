{{- if (.Values.dashboard).enabled -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: sluice-dashboard
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "sluice.labels" (list $ .Values.dashboard.labels) | nindent 4 }}
data:
  sluice.json: {{ .Files.Get "files/dashboard.json" | fromJson | toJson | quote }}
{{- end }}
