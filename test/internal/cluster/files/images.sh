#!/usr/bin/env bash
# Writes the images that every cluster needs into DIR.
set -euo pipefail
# shellcheck source=test/internal/cluster/files/image.sh
source "$(dirname "$0")/image.sh"

add_busybox
save localhost/pause:lab '"Entrypoint": ["sleep", "infinity"]' busybox:stable '"Cmd": ["sh"]'

add "$(type -P coredns)" /usr/local/bin/coredns
save localhost/coredns:lab '"Entrypoint": ["coredns"]'

add "$(type -P kube-proxy)" /usr/local/bin/kube-proxy
add_iptables
save "localhost/kube-proxy:$(kubeadm version --output short)" '"Cmd": ["kube-proxy"]'
