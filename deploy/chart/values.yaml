image:
  # The default is the name that `make image` gives. It names no registry, so load it onto the nodes or set your own.
  repository: localhost/sluice
  # When empty, it is the chart's appVersion.
  tag: ""
  # Such as sha256:…, which then decides.
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# false: sluice runs on nodes labelled sluice/enabled=true, so that a cluster can move over node by node.
# true: on every node but those labelled sluice/enabled=false, for a cluster without kube-proxy.
allNodes: false

# true: when kube-proxy has stopped on a node, sluice takes over and removes its rules. false: it stands by until they go.
removeKubeProxyRules: false

# Where kube-proxy's settings are. They are not read with apiServer. EKS has them under kube-proxy-config and config.
kubeProxyConfig:
  name: kube-proxy
  key: config.conf

# The API server's own URL, as in your kubeconfig. It cannot be the `kubernetes` Service, which needs sluice to work.
# When empty, the URL and all of kube-proxy's settings come from its ConfigMaps.
apiServer: ""

# The pods' address ranges, one for each IP family. Only with apiServer.
clusterCIDRs: []

# The cluster's DNS domain. When empty, sluice tries cluster.local, and otherwise learns it from the cluster's DNS.
clusterDomain: ""

# The lane of a Service that has no sluice/lane annotation: auto, relay or direct. Empty means auto.
lane: ""

# docs/dns.md explains these. Each that is empty or null leaves the daemon's default.
dns:
  # retry, shortcut or off
  search: ""
  cache: null
  allSuffixes: null
  services: []
  defaultNamespace: ""

metrics:
  # An IP address, with or without a port. $(NODE_IP) stands for the node's; before a port, an IPv6 one needs
  # brackets, as in [$(NODE_IP)]:9000. When empty, it is the node's address with podMonitor, and otherwise kube-proxy's setting.
  address: ""
  perService: false

# false: every packet of a Service's flows passes netfilter and routing, at some cost in speed.
bypass: true

# More flags for `sluice run`. kube-proxy's flags count only with apiServer; sluice's own always do.
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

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
# These two narrow the nodes that allNodes and the label sluice/enabled select.
nodeSelector: {}
affinity: {}
# For every object of the chart, and its pods.
commonLabels: {}
podLabels: {}
podAnnotations: {}

# For the Prometheus Operator: scraping, and the alert rules.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

# A ConfigMap with the dashboard, and the labels by which Grafana's sidecar finds it.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
