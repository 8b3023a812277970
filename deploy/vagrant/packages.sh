#!/usr/bin/env bash
# Installs containerd and Kubernetes on Debian 12, and loads sluice's image.
set -euo pipefail
: "${KUBERNETES:?}"

image=/vagrant/dist/sluice-image.tar
if [[ ! -f $image ]]; then
	echo "dist/sluice-image.tar is missing: run make image, then vagrant rsync and vagrant provision" >&2
	exit 1
fi

export DEBIAN_FRONTEND=noninteractive
apt-get update -qq
apt-get install -qq containerd curl iptables nftables conntrack tcpdump

repository=https://pkgs.k8s.io/core:/stable:/v$KUBERNETES/deb
curl -fsSL --create-dirs -o /etc/apt/keyrings/kubernetes.asc "$repository/Release.key"
echo "deb [signed-by=/etc/apt/keyrings/kubernetes.asc] $repository/ /" >/etc/apt/sources.list.d/kubernetes.list
apt-get update -qq
apt-get install -qq --no-upgrade kubeadm kubelet kubectl

# Debian's own file looks for CNI plugins elsewhere, and the kubelet expects systemd to manage cgroups.
cat >/etc/containerd/config.toml <<'END'
version = 2

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = { SystemdCgroup = true }
END
systemctl restart containerd
ctr --namespace k8s.io images import "$image"

swapoff --all
sed -i '/\sswap\s/d' /etc/fstab
