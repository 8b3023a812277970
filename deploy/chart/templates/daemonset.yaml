{{- include "sluice.checks" . -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sluice
  namespace: {{ .Release.Namespace }}
  labels:
    app.kubernetes.io/name: sluice
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: sluice
  # The new pod starts beside the old one and takes its sockets over. If it cannot, the old one carries on.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ .Values.maxSurge }}
      maxUnavailable: 0
  minReadySeconds: {{ .Values.minReadySeconds }}
  template:
    metadata:
      labels:
        {{- merge (dict "app.kubernetes.io/name" "sluice") (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: sluice
      priorityClassName: {{ .Values.priorityClassName }}
      hostNetwork: true
      # The node's own resolver: it works before any Service does, and its search list is the one that pods inherit.
      dnsPolicy: Default
      enableServiceLinks: false
      # A daemon that hangs in a takeover has the kernel kill it, which would not work on process 1.
      shareProcessNamespace: true
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - key: sluice/enabled
                    {{- if .Values.allNodes }}
                    operator: NotIn
                    values: ["false"]
                    {{- else }}
                    operator: In
                    values: ["true"]
                    {{- end }}
      {{- with .Values.tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      containers:
        # No ports are declared: on the host's network they would keep the new pod from starting beside the old.
        - name: sluice
          image: {{ printf "%s:%s" .Values.image.repository .Values.image.tag | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - run
            - --hostname-override=$(NODE_NAME)
            - --instance=$(POD_UID)
            - --probe-socket=/run/pod/probe
            {{- if not .Values.apiServer }}
            - --config=/var/lib/kube-proxy/config.conf
            {{- else if .Values.podMonitor.enabled }}
            - --metrics-bind-address=$(NODE_IP)
            {{- end }}
            {{- with .Values.clusterCIDRs }}
            - {{ join "," . | printf "--cluster-cidr=%s" | quote }}
            {{- end }}
            {{- with .Values.clusterDomain }}
            - {{ printf "--cluster-domain=%s" . | quote }}
            {{- end }}
            {{- /* The value is absent after `helm upgrade --reuse-values` from a chart that lacked it. */}}
            {{- if eq (toString .Values.bypass) "false" }}
            - --bypass=false
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            # Lets an old pod that restarts see that it was replaced.
            - name: POD_UID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.uid
            - name: NODE_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
            {{- with .Values.apiServer }}
            {{- $server := urlParse . }}
            - name: KUBERNETES_SERVICE_HOST
              value: {{ quote $server.hostname }}
            - name: KUBERNETES_SERVICE_PORT
              value: {{ regexFind ":[0-9]+$" $server.host | trimPrefix ":" | default "443" | quote }}
            {{- end }}
          # Both pods of an upgrade share the node's ports, so the probes use a socket that only this pod has.
          startupProbe:
            exec:
              command: [sluice, probe, live, --socket=/run/pod/probe]
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            exec:
              command: [sluice, probe, ready, --socket=/run/pod/probe]
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            exec:
              command: [sluice, probe, live, --socket=/run/pod/probe]
            periodSeconds: 20
            timeoutSeconds: 10
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          {{- with .Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: bpffs
              mountPath: /sys/fs/bpf
              mountPropagation: HostToContainer
            - name: state
              mountPath: /run/sluice
            - name: pod
              mountPath: /run/pod
            {{- if not .Values.apiServer }}
            - name: kube-proxy
              mountPath: /var/lib/kube-proxy
              readOnly: true
            {{- end }}
      volumes:
        # Programs and flows are pinned here, and keep working while no pod runs.
        - name: bpffs
          hostPath:
            path: /sys/fs/bpf
            type: Directory
        # Where a new pod finds the old one.
        - name: state
          hostPath:
            path: /run/sluice
            type: DirectoryOrCreate
        - name: pod
          emptyDir: {}
        {{- if not .Values.apiServer }}
        - name: kube-proxy
          configMap:
            name: kube-proxy
        {{- end }}
