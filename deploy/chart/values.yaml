image:
  # The default is the name that `make image` gives. It names no registry, so load it onto the nodes or set your own.
  repository: localhost/sluice
  tag: dev
  pullPolicy: IfNotPresent
  pullSecrets: []

# false: sluice runs on nodes labelled sluice/enabled=true, so that a cluster can move over node by node.
# true: on every node but those labelled sluice/enabled=false, for a cluster without kube-proxy.
allNodes: false

# The API server's own URL, as in your kubeconfig. It cannot be the `kubernetes` Service, which needs sluice to work.
# When empty, the URL and all of kube-proxy's settings come from the ConfigMap kube-proxy, as kubeadm and kind write it.
apiServer: ""

# The pods' address ranges, one for each IP family. Only with apiServer.
clusterCIDRs: []

# The cluster's DNS domain. When empty, sluice tries cluster.local, and otherwise learns it from the cluster's DNS.
clusterDomain: ""

# false: every packet of a Service's flows passes netfilter and routing, at some cost in speed.
bypass: true

# More flags for `sluice run`. kube-proxy's flags count only with apiServer; sluice's own always do.
extraArgs: []

# How many nodes upgrade at once, and how long a new pod must stay ready before the rollout moves on.
maxSurge: 10%
minReadySeconds: 10

# No limits by default: a throttled proxy delays every new connection of its node.
resources:
  requests:
    cpu: 100m
    memory: 128Mi

priorityClassName: system-node-critical
tolerations:
  - operator: Exists
podLabels: {}
podAnnotations: {}

# For the Prometheus Operator. With apiServer, this also serves metrics on the node's address; without it, set
# metricsBindAddress in kube-proxy's ConfigMap.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
