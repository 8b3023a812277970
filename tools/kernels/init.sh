#!/bin/sh
# The first process of the machine that boot.sh starts: it runs /job, reports and powers off.
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/busybox HOME=/root

mkdir -p /proc /sys /dev /run /tmp /root /var /etc
ln -s /run /var/run
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mount -t bpf bpf /sys/fs/bpf
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t tmpfs tmpfs /run
ip link set lo up
echo '127.0.0.1 localhost' >/etc/hosts

# Nothing loads br_netfilter or tun on demand; a node's setup does it.
modprobe -a virtio_pci virtio_console br_netfilter tun

# port prints the device of the virtio serial port with this name, once the kernel has found it.
port() {
	until path=$(grep -lx "$1" /sys/class/virtio-ports/*/name 2>/dev/null); do
		sleep 0.1
	done
	echo "/dev/$(basename "$(dirname "$path")")"
}

sh /job </dev/null >"$(port output)" 2>&1
status=$?
echo $status >"$(port status)"
poweroff -f
