{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: sluice
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "sluice.labels" (list $ .Values.podMonitor.labels) | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: sluice
  podMetricsEndpoints:
    - interval: {{ .Values.podMonitor.interval }}
      # The label namespace is a Service's. Otherwise Prometheus would put that of sluice's pod in its place.
      honorLabels: true
      relabelings:
        # The pod declares no port, so the address is built here, with brackets for IPv6.
        - sourceLabels: [__meta_kubernetes_pod_ip]
          regex: ([^:]+)
          targetLabel: __address__
          replacement: $1:{{ include "sluice.metricsPort" . }}
        - sourceLabels: [__meta_kubernetes_pod_ip]
          regex: (.*:.*)
          targetLabel: __address__
          replacement: "[$1]:{{ include "sluice.metricsPort" . }}"
        # Both pods of an upgrade have that address. Without the pod's name they are one target, counted once.
        - action: labeldrop
          regex: pod
        - sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: instance
        - targetLabel: job
          replacement: sluice
{{- end }}
