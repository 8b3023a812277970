# The pods of `bench -kubeconfig`. They go to different nodes where there are two.
apiVersion: v1
kind: ServiceAccount
metadata: {name: bench}
---
apiVersion: v1
kind: Service
metadata: {name: server}
spec:
  selector: {bench: server}
  ports:
    - {name: http, port: 8080}
    - {name: iperf, port: 5201}
    - {name: iperf-udp, port: 5201, protocol: UDP}
    - {name: sockperf, port: 11111, protocol: UDP}
---
apiVersion: v1
kind: Pod
metadata: {name: server, labels: {bench: server}}
spec:
  serviceAccountName: bench
  terminationGracePeriodSeconds: 1
  volumes: [{name: web, configMap: {name: web}}]
  containers:
    - name: main
      image: IMAGE
      command:
        - sh
        - -c
        - |
          command -v sockperf || { apt-get update && apt-get install -y haproxy iperf3 sockperf; } || exit
          iperf3 --server & sockperf server -p 11111 & exec haproxy -f /web/web.cfg
      volumeMounts: [{name: web, mountPath: /web}]
      readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 2}
---
apiVersion: v1
kind: Pod
metadata: {name: client}
spec:
  serviceAccountName: bench
  terminationGracePeriodSeconds: 1
  affinity:
    podAntiAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 100
          podAffinityTerm: {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {bench: server}}}
  containers:
    - name: main
      image: IMAGE
      command:
        - sh
        - -c
        - |
          command -v sockperf || { apt-get update && apt-get install -y wrk iperf3 sockperf; } || exit
          exec sleep 86400
      startupProbe: {exec: {command: [sh, -c, "command -v sockperf"]}, periodSeconds: 2, failureThreshold: 300}
