{{/*
A value may be absent after `helm upgrade --reuse-values` from a chart that lacked it. So the templates
read nested ones through parentheses, which give nil in place of an error.
*/}}

{{/* Takes the root and an object's own labels. The name label is the DaemonSet's selector, and always wins. */}}
{{- define "sluice.labels" -}}
{{- merge (dict "app.kubernetes.io/name" "sluice") (last . | default dict) ((first .).Values.commonLabels | default dict) | toYaml -}}
{{- end -}}

{{- define "sluice.image" -}}
{{- .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ with .Values.image.digest }}@{{ . }}{{ end -}}
{{- end -}}

{{/* A node may match any one term, so each of the user's terms gets the condition on sluice/enabled. */}}
{{- define "sluice.affinity" -}}
{{- $enabled := dict "key" "sluice/enabled" "operator" "In" "values" (list "true") -}}
{{- if .Values.allNodes -}}
  {{- $enabled = dict "key" "sluice/enabled" "operator" "NotIn" "values" (list "false") -}}
{{- end -}}
{{- $affinity := deepCopy (.Values.affinity | default dict) -}}
{{- $terms := (($affinity.nodeAffinity).requiredDuringSchedulingIgnoredDuringExecution).nodeSelectorTerms | default (list dict) -}}
{{- range $terms -}}
  {{- $_ := set . "matchExpressions" (append (.matchExpressions | default list) $enabled) -}}
{{- end -}}
{{- $required := dict "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) -}}
{{- merge (dict "nodeAffinity" $required) $affinity | toYaml -}}
{{- end -}}

{{- define "sluice.configMap" -}}
{{- (.Values.kubeProxyConfig).name | default "kube-proxy" -}}
{{- end -}}

{{- define "sluice.metricsPort" -}}
{{- regexFind `^(\[.*\]|[^:]*):[0-9]+$` ((.Values.metrics).address | default "") | regexFind "[0-9]+$" | default "10249" -}}
{{- end -}}

{{/* The flags that follow from the values, as a YAML list. */}}
{{- define "sluice.flags" -}}
{{- $flags := dict
  "cluster-cidr" (join "," (.Values.clusterCIDRs | default list))
  "cluster-domain" .Values.clusterDomain
  "default-lane" .Values.lane
  "dns-search" (toString (.Values.dns).search | replace "false" "off" | replace "<nil>" "")
  "dns-cache" (.Values.dns).cache
  "dns-all-suffixes" (.Values.dns).allSuffixes
  "dns-services" (join "," ((.Values.dns).services | default list))
  "dns-default-namespace" (.Values.dns).defaultNamespace
  "metrics-per-service" ((.Values.metrics).perService | default "")
  "remove-kube-proxy-rules" (.Values.removeKubeProxyRules | default "")
  "bypass" (eq (toString .Values.bypass) "false" | ternary false "")
-}}
{{- $metrics := (.Values.metrics).address | default (.Values.podMonitor.enabled | ternary "$(NODE_IP)" "") -}}
{{- if .Values.apiServer -}}
  {{- $_ := set $flags "metrics-bind-address" $metrics -}}
{{- else -}}
  {{- $_ := set $flags "metrics-address" $metrics -}}
  {{- $directory := eq (include "sluice.configMap" .) "kube-proxy" | ternary "kube-proxy" "kube-proxy-config" -}}
  {{- $_ := set $flags "config" (printf "/var/lib/%s/%s" $directory ((.Values.kubeProxyConfig).key | default "config.conf")) -}}
{{- end -}}
{{- $args := list -}}
{{- range $name, $value := $flags -}}
  {{- if not (has (toString $value) (list "" "<nil>")) -}}
    {{- $args = append $args (printf "--%s=%v" $name $value) -}}
  {{- end -}}
{{- end -}}
{{- with concat $args (.Values.extraArgs | default list) }}{{ toYaml . }}{{ end -}}
{{- end -}}
