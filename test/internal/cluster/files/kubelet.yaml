apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
clusterDNS: ["$DNS_ADDRESS"]
clusterDomain: cluster.local
resolvConf: ""
authentication:
  x509: { clientCAFile: $DIR/pki/ca.crt }
  webhook: { enabled: false }
authorization: { mode: AlwaysAllow }
# The rest keeps the kubelet from managing a machine that is not its own.
cgroupDriver: cgroupfs
cgroupsPerQOS: false
enforceNodeAllocatable: []
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true
oomScoreAdj: 0
maxOpenFiles: 4096
imageGCHighThresholdPercent: 100
evictionHard: { memory.available: "0%", nodefs.available: "0%", imagefs.available: "0%" }
volumePluginDir: /var/lib/kubelet/volumeplugins
