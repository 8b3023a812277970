#!/usr/bin/env bash
# Unpacks Debian's container runtime into DIR, once. Installing the packages would start containerd on this machine.
set -euo pipefail

dir=$(realpath -m "${1:?usage: setup.sh DIR}")
[[ ! -d $dir ]] || exit 0
mkdir -p "$(dirname "$dir")"
work=$(mktemp -d "$dir.XXXXXX")
trap 'rm -rf "$work"' EXIT
cd "$work"

apt-get -qq -o APT::Sandbox::User="$(id -un)" download containerd runc containernetworking-plugins busybox-static
for deb in ./*.deb; do
	dpkg-deb -x "$deb" debs
done
mkdir bin
mv debs/usr/bin/{containerd,containerd-shim-runc-v2,ctr} debs/usr/sbin/runc debs/usr/lib/cni/{ptp,bridge,portmap,host-local,loopback} debs/bin/busybox bin
mv bin "$dir"
