#!/usr/bin/env bash
# Makes node 0 the control plane, and joins any other node to it.
set -euo pipefail
: "${INDEX:?}" "${NETWORK:?}" "${TOKEN:?}"

# Without --node-ip the kubelet would take the provider's NAT address, which may be the same on every machine.
flags="--node-ip=$NETWORK.1$INDEX"
((INDEX == 0)) || flags+=" --node-labels=sluice/enabled=true"
mkdir -p /etc/default /etc/sysconfig
echo "KUBELET_EXTRA_ARGS=$flags" | tee /etc/default/kubelet >/etc/sysconfig/kubelet

if [[ ! -f /etc/kubernetes/kubelet.conf ]]; then
	if ((INDEX == 0)); then
		# The default box may lack the modules of kube-proxy's iptables mode.
		kubeadm init --skip-token-print --config /dev/stdin <<END
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: $NETWORK.10}
bootstrapTokens: [{token: $TOKEN, ttl: 0s}]
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
networking: {podSubnet: 10.244.0.0/16}
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: nftables
END
	else
		kubeadm join "$NETWORK.10:6443" --token "$TOKEN" --discovery-token-unsafe-skip-ca-verification
	fi
fi

if ((INDEX == 0)); then
	install -d -o vagrant -g vagrant ~vagrant/.kube
	install -m 600 -o vagrant -g vagrant /etc/kubernetes/admin.conf ~vagrant/.kube/config
fi
