#!/usr/bin/env bash
# Runs containerd and a kubelet in the current network namespace, with every other namespace and their cgroups private.
# SIGTERM ends them, their pods and their mounts. CLUSTER holds the configuration and images. The node's own directory
# there, nodeINDEX, holds its kubelet.conf and receives the logs. The environment gives NODE_IPS, and BRIDGED to put the
# pods on a bridge.
set -euo pipefail

cluster=${1:?usage: node.sh CLUSTER INDEX} index=${2:?usage: node.sh CLUSTER INDEX}
dir=$cluster/node$index
hierarchies=$(awk '$3 ~ /^cgroup2?$/ { print $2, $3, $4 }' /proc/self/mounts)

# outside makes child cgroups, runs the node in them and removes them. It leaves the memory hierarchy alone, so that a
# limit on the caller covers the node too.
outside() {
	if [[ $(stat -fc %T /sys/fs/cgroup) == cgroup2fs ]]; then
		echo "node.sh: needs cgroup v1 controllers: boot with systemd.unified_cgroup_hierarchy=0" >&2
		exit 1
	fi
	cgroups=()
	trap remove_cgroups EXIT
	while read -r path _ options; do
		[[ ,$options, != *,memory,* ]] || continue
		cgroups+=("$(mktemp -d "$path/sluice-node.XXXXXX")")
		for setting in cpuset.cpus cpuset.mems; do
			[[ ! -f $path/$setting ]] || cat "$path/$setting" >"${cgroups[-1]}/$setting"
		done
	done <<<"$hierarchies"

	(
		for cgroup in "${cgroups[@]}"; do
			echo $BASHPID >"$cgroup/cgroup.procs"
		done
		exec setpriv --pdeathsig KILL unshare -mpuiC --propagation private --fork --kill-child --mount-proc "$0" "$cluster" "$index"
	) &
	# This process shares the node's mounts.
	echo $! >"$dir/pid"
	trap 'kill -KILL $!' TERM INT
	wait $!
}

remove_cgroups() {
	for _ in {1..100}; do
		find "${cgroups[@]}" -depth -type d -delete 2>/dev/null || true
		# stat fails if any of them has gone, which says nothing of the others.
		[[ -n $(stat "${cgroups[@]}" 2>/dev/null) ]] || return 0
		sleep 0.2
	done
	echo "node.sh: still in use: ${cgroups[*]}" >&2
	exit 1
}

private_files() {
	mount --bind "$dir" "$dir"
	mkdir -p "$dir"/{var/lib,var/log,etc,etc-work,tmp}
	mount --bind "$dir/var/lib" /var/lib
	mount --bind "$dir/var/log" /var/log
	mount -t tmpfs tmpfs /run
	# An image may be pulled through a localhost NodePort of either family, and not every host knows both addresses.
	printf '%s localhost\n' 127.0.0.1 ::1 >"$dir/etc/hosts"
	mount -t overlay overlay -o "lowerdir=/etc,upperdir=$dir/etc,workdir=$dir/etc-work" /etc
	mount -o remount,bind,ro /
	export TMPDIR=$dir/tmp
}

# runc reads mountinfo, where a mount that is merely covered would still mislead it.
private_sys() {
	umount -Rl /sys
	mount -t sysfs sysfs /sys
	mount -t bpf bpf /sys/fs/bpf
	mount -t tmpfs tmpfs /sys/fs/cgroup
	while read -r path type options; do
		mkdir -p "$path"
		[[ ,$options, == *,memory,* ]] || mount -t "$type" -o "$options" "$type" "$path"
	done <<<"$hierarchies"
}

# The kubelet insists on these values. It is shown them, and cannot change the machine's.
private_sysctls() {
	mount --bind /proc/sys /proc/sys
	mount --bind /proc/sys/net /proc/sys/net
	mount -o remount,bind,ro /proc/sys
	for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
		kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
		file=$(mktemp -p /run)
		echo "${setting#*=}" >"$file"
		mount --bind "$file" "/proc/sys/${setting%=*}"
	done
}

# The routed pod network is the Vagrant lab's, with IPv6 and host ports added.
pod_network() {
	local edits=(
		-e 's|"routes": \[|"ranges": [[{"subnet": "fd00:244:0:'"$index"'::/64"}]], &{"dst": "::/0"}, |'
		-e 's|}}$|&, {"type": "portmap", "capabilities": {"portMappings": true}}|'
	)
	INDEX=$index NETWORK=192.168.56 "$(dirname "$0")/../../../../deploy/vagrant/network.sh"
	if [[ -n ${BRIDGED:-} ]]; then
		# A bridge otherwise takes the address of a port, and changes it when that pod goes.
		ip link add cni0 address "02:00:00:00:00:0$index" type bridge
		edits+=(-e 's|"type": "ptp"|"type": "bridge", "isGateway": true, "hairpinMode": true|')
	fi
	sed -i "${edits[@]}" /etc/cni/net.d/*
}

await_containerd() {
	for _ in {1..600}; do
		! ctr version >/dev/null 2>&1 || return 0
		sleep 0.1
	done
	echo "node.sh: containerd did not start" >&2
	exit 1
}

inside() {
	hostname "node$index"
	private_files
	private_sys
	private_sysctls
	mount --make-rshared /
	mount --make-rprivate /sys/fs/cgroup
	pod_network

	containerd --config "$cluster/containerd.toml" >"$dir/containerd.log" 2>&1 &
	await_containerd
	for image in "$cluster"/images/*.tar; do
		ctr --namespace k8s.io images import "$image"
	done
	# The kubelet needs to see a memory cgroup, and runc must not.
	unshare -m --propagation unchanged sh -ec 'mount -t cgroup -o ro,memory cgroup /sys/fs/cgroup/memory; exec "$@"' - \
		kubelet --config "$cluster/kubelet.yaml" --kubeconfig "$dir/kubelet.conf" --node-ip "$NODE_IPS" >"$dir/kubelet.log" 2>&1 &
	wait -n
}

if (($$ == 1)); then
	inside
else
	outside
fi
