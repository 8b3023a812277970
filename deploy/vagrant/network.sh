#!/usr/bin/env bash
# Gives node INDEX, at NETWORK.1INDEX, the pod range 10.244.INDEX.0/24 and a route to that of every other node.
set -euo pipefail
: "${INDEX:?}" "${NETWORK:?}"

mkdir -p /etc/cni/net.d
cat >/etc/cni/net.d/10-lab.conflist <<END
{
  "cniVersion": "1.0.0",
  "name": "lab",
  "plugins": [
    {"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.244.$INDEX.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}
  ]
}
END

sysctl -qw net.ipv4.ip_forward=1
# All ten possible nodes, so that adding a worker needs no change on the others.
for peer in {0..9}; do
	((peer == INDEX)) || ip route replace "10.244.$peer.0/24" via "$NETWORK.1$peer"
done

nft -f - <<'END'
table ip lab
delete table ip lab
table ip lab {
	chain postrouting {
		type nat hook postrouting priority srcnat
		ip saddr 10.244.0.0/16 ip daddr != 10.244.0.0/16 masquerade
	}
}
END
