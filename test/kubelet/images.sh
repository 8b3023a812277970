#!/usr/bin/env bash
# Writes the images that the cluster runs beside sluice into DIR, from programs on PATH, so that nothing is pulled.
set -euo pipefail

dir=${1:?usage: images.sh DIR}
root=$dir/root
mkdir -p "$root"

# add copies a file to a path in the image, with its shared libraries.
add() {
	install -D "$1" "$root$2"
	{ ldd "$1" 2>/dev/null || true; } | { grep -oP '/\S+(?= \(0x)' || true; } | xargs -r cp -Lu --parents -t "$root"
}

add_busybox() {
	add "$(type -P busybox)" /bin/busybox
	for applet in $(busybox --list); do
		[[ -e $root/bin/$applet ]] || ln -s busybox "$root/bin/$applet"
	done
}

# save packs what was added as an image with this name and entry point, in the layout of `docker save`.
save() {
	local name=$1 entrypoint=$2 layer
	tar -C "$root" -cf "$dir/layer" .
	layer=$(sha256sum <"$dir/layer" | cut -d' ' -f1)
	cat >"$dir/config.json" <<-END
		{"os": "linux", "architecture": "$(go env GOARCH)", "rootfs": {"type": "layers", "diff_ids": ["sha256:$layer"]},
		"config": {"Env": ["PATH=/usr/local/bin:/usr/sbin:/bin"], "Entrypoint": $entrypoint}}
	END
	echo '[{"Config": "config.json", "RepoTags": ["'"$name"'"], "Layers": ["layer"]}]' >"$dir/manifest.json"
	tar -C "$dir" --remove-files -cf "$dir/${name//[\/:]/-}.tar" manifest.json config.json layer
	rm -r "$root"
}

add_busybox
save busybox:stable '[]'

add_busybox
save localhost/pause:lab '["sleep", "infinity"]'

add "$(type -P coredns)" /usr/local/bin/coredns
save localhost/coredns:lab '["coredns"]'

add_busybox
for program in haproxy wrk iperf3 sockperf; do
	add "$(type -P $program)" /usr/local/bin/$program
done
mkdir -p "$root/tmp"
save localhost/bench:lab '[]'

add "$(type -P false)" /usr/local/bin/sluice
save localhost/sluice:broken '["sluice"]'

add "$(type -P kube-proxy)" /usr/local/bin/kube-proxy
add "$(type -P nft)" /usr/sbin/nft
add "$(type -P xtables-nft-multi)" /usr/sbin/xtables-nft-multi
for name in ip{,6}tables{,-save,-restore}; do
	ln -s xtables-nft-multi "$root/usr/sbin/$name"
done
for extension in /usr/lib/*/xtables/*.so; do
	add "$extension" "$extension"
done
save "localhost/kube-proxy:$(kubeadm version --output short)" '[]'
