# CoreDNS reaches the API server through the kubernetes Service, as it does in a real cluster.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: coredns }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: coredns }
subjects: [{ kind: ServiceAccount, name: default, namespace: kube-system }]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: coredns }
rules:
  - apiGroups: ["", discovery.k8s.io]
    resources: [services, namespaces, endpointslices]
    verbs: [list, watch]
---
apiVersion: v1
kind: ConfigMap
metadata: { name: coredns, namespace: kube-system }
data:
  Corefile: |
    cluster.local {
      ready
      kubernetes
    }
    . {
      template ANY ANY {
        rcode NXDOMAIN
      }
    }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: coredns, namespace: kube-system }
spec:
  selector: { matchLabels: { app: coredns } }
  template:
    metadata: { labels: { app: coredns } }
    spec:
      dnsPolicy: Default
      containers:
        - name: coredns
          image: localhost/coredns:lab
          args: [-conf, /etc/coredns/Corefile]
          readinessProbe: { httpGet: { path: /ready, port: 8181 }, periodSeconds: 1 }
          volumeMounts: [{ name: config, mountPath: /etc/coredns }]
      volumes: [{ name: config, configMap: { name: coredns } }]
---
apiVersion: v1
kind: Service
metadata: { name: kube-dns, namespace: kube-system }
spec:
  clusterIP: 10.96.0.10
  selector: { app: coredns }
  ports:
    - { name: dns, port: 53, protocol: UDP }
    - { name: dns-tcp, port: 53, protocol: TCP }
---
# The test serves and dials inside these two pods' network namespaces.
apiVersion: v1
kind: Pod
metadata: { name: echo, labels: { app: echo } }
spec:
  containers: [{ name: idle, image: "localhost/pause:lab" }]
---
apiVersion: v1
kind: Pod
metadata: { name: load }
spec:
  containers: [{ name: idle, image: "localhost/pause:lab" }]
---
apiVersion: v1
kind: Service
metadata: { name: echo }
spec:
  ipFamilyPolicy: RequireDualStack
  clusterIP: 10.96.0.20
  clusterIPs: [10.96.0.20, "fd00:96::20"]
  selector: { app: echo }
  ports:
    - { name: tcp, port: 7, targetPort: 7007, protocol: TCP }
    - { name: udp, port: 7, targetPort: 7007, protocol: UDP }
