# The demo's Services. With --keep, edit this file and the daemon follows.
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  type: NodePort
  clusterIP: 10.96.0.80
  ports: [{port: 80, nodePort: 30080}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: web, labels: {kubernetes.io/service-name: web}}
addressType: IPv4
ports: [{port: 8080}]
endpoints: [{addresses: [10.244.0.11]}, {addresses: [10.244.0.12]}, {addresses: [10.244.0.13]}]
---
# The same pods, on a port where nothing listens.
apiVersion: v1
kind: Service
metadata: {name: closed}
spec:
  clusterIP: 10.96.0.81
  ports: [{port: 80}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: closed, labels: {kubernetes.io/service-name: closed}}
addressType: IPv4
ports: [{port: 8081}]
endpoints: [{addresses: [10.244.0.11]}, {addresses: [10.244.0.12]}, {addresses: [10.244.0.13]}]
---
# One replica, which the demo starts late.
apiVersion: v1
kind: Service
metadata: {name: sleepy, annotations: {sluice/hold: 2m}}
spec:
  clusterIP: 10.96.0.82
  ports: [{port: 80}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: sleepy, labels: {kubernetes.io/service-name: sleepy}}
addressType: IPv4
ports: [{port: 8080}]
endpoints: [{addresses: [10.244.0.20]}]
---
apiVersion: v1
kind: Service
metadata: {name: kube-dns, namespace: kube-system}
spec:
  clusterIP: 10.96.0.10
  ports: [{name: dns, port: 53, protocol: UDP}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: kube-dns, namespace: kube-system, labels: {kubernetes.io/service-name: kube-dns}}
addressType: IPv4
ports: [{name: dns, port: 53, protocol: UDP}]
endpoints: [{addresses: [10.244.0.53]}]
---
apiVersion: v1
kind: Pod
metadata: {name: client}
status: {podIP: 10.244.0.2}
