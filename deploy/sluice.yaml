# Generated from deploy/chart by `make manifest`. Do not edit.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sluice
  namespace: kube-system
  labels:
    app.kubernetes.io/name: sluice
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sluice
  labels:
    app.kubernetes.io/name: sluice
rules:
  - apiGroups: [""]
    resources: [services, nodes]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list, watch]
  # Pods say which search list a DNS client has, and give the tools its name.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: sluice
  labels:
    app.kubernetes.io/name: sluice
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: sluice
subjects:
  - kind: ServiceAccount
    name: sluice
    namespace: kube-system
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sluice
  namespace: kube-system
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
      maxSurge: 10%
      maxUnavailable: 0
  minReadySeconds: 10
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sluice
    spec:
      serviceAccountName: sluice
      priorityClassName: system-node-critical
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
                operator: In
                values:
                - "true"
      tolerations:
        - operator: Exists
      containers:
        # No ports are declared: on the host's network they would keep the new pod from starting beside the old.
        - name: sluice
          image: "localhost/sluice:dev"
          imagePullPolicy: IfNotPresent
          args:
            - run
            - --hostname-override=$(NODE_NAME)
            - --instance=$(POD_UID)
            - --probe-socket=/run/pod/probe
            - --config=/var/lib/kube-proxy/config.conf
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
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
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
            - name: kube-proxy
              mountPath: /var/lib/kube-proxy
              readOnly: true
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
        # Optional, so that the pod starts and can say what is missing.
        - name: kube-proxy
          configMap:
            name: kube-proxy
            optional: true
