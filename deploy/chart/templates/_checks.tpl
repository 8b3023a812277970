{{/* Refuses values that would give pods that never start, or settings that silently do nothing. */}}
{{- define "sluice.checks" -}}
{{- if .Values.apiServer -}}
  {{- if not (regexMatch `^https://([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]+)?/?$` .Values.apiServer) -}}
    {{- fail (printf "apiServer %q: want https://HOST or https://HOST:PORT" .Values.apiServer) -}}
  {{- end -}}
  {{- if regexMatch `^https://kubernetes(\.default(\.svc(\..*)?)?)?(:[0-9]+)?/?$` .Values.apiServer -}}
    {{- fail "apiServer names a Service, which works only once sluice does: give the API server's own address" -}}
  {{- end -}}
{{- else if ne .Release.Namespace "kube-system" -}}
  {{- fail "kube-proxy's ConfigMap is in kube-system: install with --namespace kube-system, or set apiServer" -}}
{{- else if .Values.clusterCIDRs -}}
  {{- fail "clusterCIDRs needs apiServer: without it, the ranges come from kube-proxy's ConfigMap" -}}
{{- end -}}
{{- if and .Values.podMonitor.enabled (regexMatch `^(127\.|\[?::1(\]|$))` ((.Values.metrics).address | default "")) -}}
  {{- fail "Prometheus cannot reach metrics.address, which is on loopback: leave it empty, or turn podMonitor off" -}}
{{- end -}}
{{- end -}}
