#!/usr/bin/env bash
# Makes node 0 the control plane, and joins any other node to it.
set -euo pipefail
: "${INDEX:?}" "${NETWORK:?}" "${TOKEN:?}"

# Without --node-ip the kubelet would take the provider's NAT address, which may be the same on every machine.
flags="--node-ip=$NETWORK.1$INDEX"
((INDEX == 0)) || flags+=" --node-labels=sluice/enabled=true"
echo "KUBELET_EXTRA_ARGS=$flags" >/etc/default/kubelet

if [[ ! -f /etc/kubernetes/kubelet.conf ]]; then
	if ((INDEX == 0)); then
		kubeadm init --apiserver-advertise-address "$NETWORK.10" --pod-network-cidr 10.244.0.0/16 \
			--token "$TOKEN" --token-ttl 0 --skip-token-print
	else
		kubeadm join "$NETWORK.10:6443" --token "$TOKEN" --discovery-token-unsafe-skip-ca-verification
	fi
fi

if ((INDEX == 0)); then
	install -d -o vagrant -g vagrant ~vagrant/.kube
	install -m 600 -o vagrant -g vagrant /etc/kubernetes/admin.conf ~vagrant/.kube/config
fi
