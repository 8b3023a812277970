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
