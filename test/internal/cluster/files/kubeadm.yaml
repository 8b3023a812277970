# Makes kubeadm write the certificates, and the DaemonSet and ConfigMap of kube-proxy that real clusters have.
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: { advertiseAddress: "$API_ADDRESS", bindPort: 6443 }
nodeRegistration: { name: node1, criSocket: "unix:///run/containerd/containerd.sock" }
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: $KUBERNETES_VERSION
imageRepository: localhost
certificatesDir: $DIR/pki
encryptionAlgorithm: ECDSA-P256
networking:
  podSubnet: $POD_RANGES
  serviceSubnet: $SERVICE_RANGES
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: $PROXY_MODE
oomScoreAdj: 0
# The size of the conntrack table belongs to the whole machine.
conntrack: { maxPerCore: 0 }
