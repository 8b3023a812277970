#!/usr/bin/env bash
# Installs containerd and Kubernetes with dnf or apt, and loads sluice's image.
set -euo pipefail
: "${KUBERNETES:?}" "${CONTAINERD:?}"
export PATH=$PATH:/usr/local/bin

image=/vagrant/dist/sluice-image.tar
if [[ ! -f $image ]]; then
	echo "dist/sluice-image.tar is missing: run make image, then vagrant rsync and vagrant provision" >&2
	exit 1
fi

repository=https://pkgs.k8s.io/core:/stable:/v$KUBERNETES

with_dnf() {
	cat >/etc/yum.repos.d/kubernetes.repo <<END
[kubernetes]
name=Kubernetes
baseurl=$repository/rpm/
gpgcheck=1
gpgkey=$repository/rpm/repodata/repomd.xml.key
END
	dnf install -qy crun tar iptables-nft nftables conntrack-tools tcpdump kubeadm kubelet kubectl
	# kubeadm supports neither an enforcing SELinux nor a firewall that is closed to the other nodes.
	setenforce 0 || true
	sed -i 's/^SELINUX=enforcing/SELINUX=permissive/' /etc/selinux/config
	systemctl disable --now firewalld 2>/dev/null || true
	systemctl enable kubelet
}

with_apt() {
	local keyring=/etc/apt/keyrings/kubernetes-apt-keyring.gpg
	export DEBIAN_FRONTEND=noninteractive
	apt-get update -qq
	apt-get install -qq crun ca-certificates curl gpg iptables nftables conntrack tcpdump
	# The key expires and is then extended, so it is fetched on each run.
	install -d -m 755 /etc/apt/keyrings
	curl -fsSL "$repository/deb/Release.key" | gpg --dearmor --yes -o $keyring
	echo "deb [signed-by=$keyring] $repository/deb/ /" >/etc/apt/sources.list.d/kubernetes.list
	apt-get update -qq
	apt-get install -qq --no-upgrade kubeadm kubelet kubectl
}

if type -P dnf >/dev/null; then with_dnf; else with_apt; fi

# Coming kubelets need containerd 2, which not every distribution has.
cd "$(mktemp -d)"
archive=containerd-$CONTAINERD-linux-$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/').tar.gz
curl -fsSL --remote-name-all "https://github.com/containerd/containerd/releases/download/v$CONTAINERD/$archive"{,.sha256sum}
sha256sum --check "$archive.sha256sum"
tar -xzf "$archive" -C /usr/local

# The kubelet expects systemd to manage cgroups.
mkdir -p /etc/containerd
cat >/etc/containerd/config.toml <<'END'
version = 3

[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = { BinaryName = "crun", SystemdCgroup = true }
END
cat >/etc/systemd/system/containerd.service <<'END'
[Service]
Type=notify
ExecStart=/usr/local/bin/containerd
Delegate=yes
KillMode=process
Restart=always

[Install]
WantedBy=multi-user.target
END
systemctl daemon-reload
systemctl enable containerd
systemctl restart containerd
ctr --namespace k8s.io images import "$image"

swapoff --all
sed -i '/\sswap\s/d' /etc/fstab
