#!/usr/bin/env bash
# Runs a command as root on another Linux kernel, under QEMU with no network device, and exits with its status.
set -euo pipefail

usage() {
	cat >&2 <<'END'
usage: boot.sh [-k 6.1|6.12] [-t SECONDS] [-f FILE]... [-e NAME=VALUE]... COMMAND [ARGUMENT]...

  -k  the kernel (default 6.1)
  -t  stop the machine after this long (default 300)
  -f  also copy this program, file or directory; a bare name is looked up on PATH
  -e  set this environment variable

The machine holds BusyBox, COMMAND, ./testdata and each FILE, at the same paths as here and with their
shared libraries. To run a package's tests there:

  go test -exec "$PWD/tools/kernels/boot.sh -k 6.1" ./PACKAGE
END
	exit 2
}

# add copies a file or directory into the machine, and prints its absolute path.
add() {
	local path=$1
	[[ $path == */* ]] || path=$(type -P "$1" || echo "$1")
	if [[ ! -e $path ]]; then
		echo "boot.sh: $1: no such program, file or directory" >&2
		return 2
	fi
	path=$(realpath -s "$path")
	{
		echo "$path"
		if [[ -f $path && -x $path ]]; then
			ldd "$path" 2>/dev/null | grep -oP '/\S+(?= \(0x)' || true
		fi
	} | xargs -d '\n' cp -RLu --parents -t "$work/root"
	echo "$path"
}

here=$(dirname "$(realpath "$0")")
series=6.1 limit=300 files=() variables=()
while getopts k:t:f:e: option; do
	case $option in
	k) series=$OPTARG ;;
	t) limit=$OPTARG ;;
	f) files+=("$OPTARG") ;;
	e) variables+=("$OPTARG") ;;
	*) usage ;;
	esac
done
shift $((OPTIND - 1))
(($# > 0)) || usage
if ! type -P qemu-system-x86_64 >/dev/null; then
	echo "boot.sh: qemu-system-x86_64 is missing: install the package qemu-system-x86" >&2
	exit 2
fi

kernel=$("$here/fetch.sh" "$series")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/root$PWD"

[[ ! -d testdata ]] || files+=(./testdata)
for file in "${files[@]}"; do
	add "$file" >/dev/null
done
program=$(add "$1")
shift
job=(env "${variables[@]}" "$program" "$@")
echo "cd ${PWD@Q} && PATH=\$PATH:${PATH@Q} exec ${job[*]@Q}" >"$work/root/job"
install "$here/init.sh" "$work/root/init"
{
	cat "$kernel/base.cpio"
	(cd "$work/root" && find . | "$kernel/busybox" cpio -o -H newc 2>/dev/null)
} >"$work/initrd"

# Emulation works everywhere, nested virtual machines included, where KVM may open and then hang.
# With a thread for each CPU, one can keep running stale code while the kernel patches itself, and both lock up.
timeout --foreground --kill-after 5 "$limit" qemu-system-x86_64 -accel tcg,thread=single -cpu max -smp 2 -m 2048 \
	-nodefaults -nic none -display none -no-reboot \
	-kernel "$kernel/vmlinuz" -initrd "$work/initrd" \
	-append 'console=ttyS0 panic=-1 oops=panic quiet mitigations=off cryptomgr.notests' \
	-serial "file:$work/console" -device virtio-serial-pci \
	-chardev file,id=output,path=/dev/stdout,append=on -device virtserialport,chardev=output,name=output \
	-chardev "file,id=status,path=$work/status" -device virtserialport,chardev=status,name=status \
	</dev/null | cat || true

if [[ ! -s $work/status ]]; then
	echo "boot.sh: Linux $series crashed, or did not finish within $limit s; its console ends:" >&2
	tail -n 60 "$work/console" >&2
	exit 124
fi
exit "$(<"$work/status")"
