# Three web servers that answer with their own name and the client's address, and a pod to ask from:
#
#   kubectl exec deployment/client -- wget -qO- web/cgi-bin/hello
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  replicas: 3
  selector:
    matchLabels: { app: web }
  template:
    metadata:
      labels: { app: web }
    spec:
      terminationGracePeriodSeconds: 1
      tolerations:
        - key: node-role.kubernetes.io/control-plane
          operator: Exists
      containers:
        - name: web
          image: busybox:stable
          command:
            - sh
            - -ec
            - |
              mkdir -p /www/cgi-bin
              cat >/www/cgi-bin/hello <<'END'
              #!/bin/sh
              printf 'Content-Type: text/plain\r\n\r\n%s sees %s\n' "$(hostname)" "$REMOTE_ADDR"
              END
              chmod +x /www/cgi-bin/hello
              exec httpd -f -p 8080 -h /www
          readinessProbe:
            tcpSocket: { port: 8080 }
            periodSeconds: 2
---
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  type: NodePort
  selector: { app: web }
  ports:
    - { port: 80, targetPort: 8080, nodePort: 30080 }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: client
spec:
  selector:
    matchLabels: { app: client }
  template:
    metadata:
      labels: { app: client }
    spec:
      terminationGracePeriodSeconds: 1
      tolerations:
        - key: node-role.kubernetes.io/control-plane
          operator: Exists
      containers:
        - name: client
          image: busybox:stable
          command: [sleep, infinity]
