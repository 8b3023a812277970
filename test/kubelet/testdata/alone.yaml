# The chart's values for a cluster without kube-proxy.
allNodes: true
apiServer: https://192.168.56.10:6443
clusterCIDRs: [10.244.0.0/16, "fd00:244::/56"]
minReadySeconds: 0
# The size of the conntrack table belongs to the whole machine.
extraArgs: [--conntrack-max-per-core=0]
