#!/usr/bin/env bash
# Writes the images of Kubernetes' suite into DIR, from the programs in TOOLS and on PATH.
set -euo pipefail
tools=${1:?usage: images.sh TOOLS DIR}
# shellcheck source=test/internal/cluster/files/image.sh
source "$(dirname "$0")/../internal/cluster/files/image.sh" "$2"

name_of() { "$tools/suite.test" -image-name "$1"; }

# store puts a file into a registry's directory under its digest, and prints the fields that describe it.
store() {
	local sum
	sum=$(sha256sum <"$2" | cut -d' ' -f1)
	install -D "$2" "$registry/$1/sha256/${sum:0:2}/$sum/data"
	echo '"digest": "sha256:'"$sum"'", "size": '"$(stat -c %s "$2")"
}

# One spec has a node pull pause:testing through a localhost NodePort, from agnhost's registry.
registry=$dir/registry/pause
add_busybox
write_config "$(seal)" '"Entrypoint": ["sleep", "infinity"]' >"$dir/config"
cat >"$dir/manifest" <<END
{"schemaVersion": 2, "mediaType": "application/vnd.oci.image.manifest.v1+json",
"config": {"mediaType": "application/vnd.oci.image.config.v1+json", $(store blobs "$dir/config")},
"layers": [{"mediaType": "application/vnd.oci.image.layer.v1.tar", $(store blobs "$dir/layer")}]}
END
digest=$(store manifests "$dir/manifest" | grep -o 'sha256:[0-9a-f]*')
echo "$digest" >"$registry/manifests/testing"

mkdir -p "$root"/{etc,tmp,uploads,var,www}
chmod 1777 "$root"/{tmp,uploads}
mv "$dir/registry" "$root/var/"
for program in bash conntrack curl dig getent ip nslookup socat ss wget; do
	add "$(type -P $program)" /usr/bin/$program
done
add "$(type -P nc.openbsd)" /usr/bin/nc
add "$(type -P coredns)" /coredns
add "$tools/agnhost" /agnhost
add "$tools/regression-issue-74839" /regression-issue-74839
add_iptables
mkdir -p "$root/bin"
# busybox's shell would run its own nc and wget in place of these.
ln -s ../usr/bin/bash "$root/bin/bash"
ln -s ../usr/bin/bash "$root/bin/sh"
ln -s agnhost "$root/agnhost-2"
add_busybox
cp "$tools"/localhost.{crt,key} "$root/"
cp /etc/{protocols,services} "$root/etc/"
echo 'hosts: files dns' >"$root/etc/nsswitch.conf"
# The specs expect busybox's wget, which tries once. Debian's build of that one crashes when given a timeout.
echo 'tries = 1' >"$root/etc/wgetrc"
echo 'It works.' >"$root/www/index.html"
save "$(name_of agnhost)" '"Entrypoint": ["/agnhost"], "Cmd": ["pause"]' \
	"$(name_of busybox)" '"Cmd": ["sh"]' \
	"$(name_of iptables)" '"Cmd": ["sh"]' \
	"$(name_of dns)" '"Cmd": ["sh"]' \
	"$(name_of nginx)" '"Cmd": ["httpd", "-f", "-h", "/www"]' \
	"$(name_of pause)" '"Entrypoint": ["/agnhost", "pause"]' \
	"$(name_of regression)" '"Entrypoint": ["/regression-issue-74839"]'
