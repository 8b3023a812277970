{{- include "sluice.checks" . -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sluice
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "sluice.labels" (list $ nil) | nindent 4 }}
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
        {{- include "sluice.labels" (list $ .Values.podLabels) | nindent 8 }}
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
        {{- merge (dict "kubernetes.io/os" "linux") (.Values.nodeSelector | default dict) | toYaml | nindent 8 }}
      affinity:
        {{- include "sluice.affinity" . | nindent 8 }}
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
          image: {{ include "sluice.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - run
            - --hostname-override=$(NODE_NAME)
            - --instance=$(POD_UID)
            - --probe-socket=/run/pod/probe
            {{- with include "sluice.flags" . }}
            {{- . | nindent 12 }}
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
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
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
            - name: xtables-lock
              mountPath: /run/xtables.lock
            {{- if not .Values.apiServer }}
            - name: kube-proxy
              mountPath: /var/lib/kube-proxy
              readOnly: true
            {{- if ne (include "sluice.configMap" .) "kube-proxy" }}
            - name: kube-proxy-config
              mountPath: /var/lib/kube-proxy-config
              readOnly: true
            {{- end }}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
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
        # Held while sluice removes kube-proxy's rules from iptables-legacy.
        - name: xtables-lock
          hostPath:
            path: /run/xtables.lock
            type: FileOrCreate
        {{- if not .Values.apiServer }}
        # Optional, so that the pod starts and can say what is missing.
        - name: kube-proxy
          configMap:
            name: kube-proxy
            optional: true
        {{- if ne (include "sluice.configMap" .) "kube-proxy" }}
        - name: kube-proxy-config
          configMap:
            name: {{ include "sluice.configMap" . | quote }}
            optional: true
        {{- end }}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
