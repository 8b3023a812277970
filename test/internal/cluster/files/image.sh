# shellcheck shell=bash
# Functions that make images from this machine's programs, so that nothing is pulled. Source this with the
# directory that is to receive the archives.

dir=${1:?usage: source image.sh DIR}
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

add_iptables() {
	add "$(type -P nft)" /usr/sbin/nft
	add "$(type -P xtables-nft-multi)" /usr/sbin/xtables-nft-multi
	for name in ip{,6}tables{,-save,-restore}; do
		ln -s xtables-nft-multi "$root/usr/sbin/$name"
	done
	# The extensions all need the same few libraries.
	cp -L --parents -t "$root" /usr/lib/*/xtables/*.so
	ldd /usr/lib/*/xtables/*.so | grep -oP '/\S+(?= \(0x)' | sort -u | xargs cp -Lu --parents -t "$root"
}

# seal makes a layer of what was added, and prints its digest.
seal() {
	tar -C "$root" -cf "$dir/layer" .
	rm -r "$root"
	sha256sum <"$dir/layer" | cut -d' ' -f1
}

# write_config writes the configuration of an image with this layer and these further fields.
write_config() {
	cat <<-END
		{"os": "linux", "architecture": "$(go env GOARCH)", "rootfs": {"type": "layers", "diff_ids": ["sha256:$1"]},
		"config": {"Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin:/bin"], $2}}
	END
}

# save packs what was added, in the layout of `docker save`. It takes pairs of a name and the fields of that
# image's configuration. The images share their one layer.
save() {
	local archive=$dir/${1//[\/:]/-}.tar layer entries=() configs=()
	layer=$(seal)
	while (($# > 0)); do
		configs+=("config$#.json")
		write_config "$layer" "$2" >"$dir/${configs[-1]}"
		entries+=('{"Config": "'"${configs[-1]}"'", "RepoTags": ["'"$1"'"], "Layers": ["layer"]}')
		shift 2
	done
	(IFS=, && echo "[${entries[*]}]" >"$dir/manifest.json")
	tar -C "$dir" --remove-files -cf "$archive" manifest.json "${configs[@]}" layer
}
