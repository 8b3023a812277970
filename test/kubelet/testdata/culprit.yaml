# A Service with one pod that does not listen, and a client that keeps connecting.
apiVersion: v1
kind: Pod
metadata: {name: good, labels: {app: shop}}
spec:
  nodeName: node2
  containers:
    - name: main
      image: localhost/sluice:dev
      command: [sluice, check-agent, serve]
---
apiVersion: v1
kind: Pod
metadata: {name: bad, labels: {app: shop}}
spec:
  nodeName: node3
  containers:
    - name: main
      image: localhost/sluice:dev
      command: [sluice, check-agent, wait]
---
apiVersion: v1
kind: Pod
metadata: {name: shopper}
spec:
  nodeName: node1
  containers:
    - name: main
      image: busybox:stable
      command: [sh, -c, "for i in $(seq 3000); do echo hello | nc -w 1 10.96.0.30 80; sleep 0.2; done"]
---
apiVersion: v1
kind: Service
metadata: {name: shop}
spec:
  clusterIP: 10.96.0.30
  selector: {app: shop}
  ports: [{port: 80, targetPort: 8080}]
