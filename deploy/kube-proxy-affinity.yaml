# Keeps kube-proxy off the nodes that sluice serves:
#
#   kubectl -n kube-system patch daemonset kube-proxy --patch-file deploy/kube-proxy-affinity.yaml
#
# This replaces any required node affinity that the DaemonSet has. If it has one, add the expression to each term by hand.
spec:
  template:
    spec:
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - key: sluice/enabled
                    operator: NotIn
                    values: ["true"]
