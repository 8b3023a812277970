#!/usr/bin/env bash
# Prepares one of Debian 12's kernels for boot.sh, once, and prints the directory that holds it:
# vmlinuz, and base.cpio with BusyBox and the networking modules.
set -euo pipefail

declare -A packages=([6.1]=linux-image-cloud-amd64 [6.12]=linux-image-6.12-cloud-amd64)

# Paths under the kernel's module tree. What they depend on comes along.
modules='^kernel/(net/(sched|netfilter|ipv4|ipv6|bridge|8021q|sctp|netlink|packet|unix|xfrm)/|crypto/|lib/ts_|'
modules+='drivers/(virtio/virtio_pci|char/virtio_console|net/(veth|tun|dummy|vxlan|geneve|bonding|wireguard|netkit)))'

series=${1:-}
if [[ -z $series || -z ${packages[$series]:-} ]]; then
	echo "fetch.sh: unknown kernel '$series': want 6.1 or 6.12" >&2
	exit 2
fi

cache=${XDG_CACHE_HOME:-$HOME/.cache}/sluice/kernels
target=$cache/$series-$(sha256sum <"$0" | cut -c1-8)
mkdir -p "$cache"
exec 9>"$cache/$series.lock"
flock 9
if [[ -d $target ]]; then
	echo "$target"
	exit
fi

image=$(apt-cache depends "${packages[$series]}" 2>/dev/null | awk '/Depends: linux-image/ { print $2; exit }') || true
if [[ -z $image ]]; then
	echo "fetch.sh: apt does not know ${packages[$series]}: use Debian 12 on amd64 and run apt-get update" >&2
	exit 1
fi
release=${image#linux-image-}

work=$(mktemp -d "$cache/fetch.XXXXXX")
trap 'rm -rf "$work"' EXIT
cd "$work"
echo "fetching $image" >&2
apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$image" busybox-static >&2
for deb in ./*.deb; do
	dpkg-deb -x "$deb" debs
done
busybox=$work/debs/bin/busybox

mkdir -p root/{busybox,sbin,bin,"lib/modules/$release"} out
cp "$busybox" root/busybox/
for applet in $("$busybox" --list); do
	[[ $applet == busybox ]] || ln -s busybox "root/busybox/$applet"
done
ln -s /busybox/busybox root/bin/sh
# The kernel runs this path to load a module on demand.
ln -s /busybox/busybox root/sbin/modprobe

# Modules are unpacked here, where it is many times faster than under emulation.
tree=debs/lib/modules/$release
find "$tree" -name '*.ko.xz' -print0 | xargs -0 -r -P "$(nproc)" -n 64 xz -d
"$busybox" depmod -b debs "$release"
grep -E "$modules" "$tree/modules.dep" | tr -d : | tr ' ' '\n' | grep . | sort -u |
	tar -C "$tree" -cT - | tar -C "root/lib/modules/$release" -x
"$busybox" depmod -b root "$release"

(cd root && find . | "$busybox" cpio -o -H newc 2>/dev/null) >out/base.cpio
mv "debs/boot/vmlinuz-$release" out/vmlinuz
cp "$busybox" out/
mv out "$target"
echo "$target"
