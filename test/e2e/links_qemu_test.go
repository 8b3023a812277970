//go:build qemu

// These need a distribution's kernel, with all its kinds of link, so `make test-kernels` runs them.

package e2e

import (
	"slices"
	"testing"

	"github.com/sluice-proxy/sluice/test/internal/expect"
	"github.com/sluice-proxy/sluice/test/lab"
)

// useTunnel is the end of a script that has made a link "tunnel" to the other node.
const useTunnel = `
	ip link set tunnel mtu 1360 up
	ip address add $end4 dev tunnel
	ip address add $end6 dev tunnel nodad
	ip route replace $far_pods4 via $far_end4 dev tunnel onlink
	ip route delete $far_pods6
	ip route add $far_pods6 via $far_end6 dev tunnel onlink`

const geneve = `ip link add tunnel type geneve id 1 remote $far_self4` + useTunnel

// encrypt defines a function that gives the two nodes keys for one mode of IPsec.
const encrypt = `
	encrypt() {
		key="aead rfc4106(gcm(aes)) 0x0102030405060708090a0b0c0d0e0f1011121314 128"
		ip xfrm state add src $self4 dst $far_self4 proto esp spi 1 mode $1 flag af-unspec $key
		ip xfrm state add src $far_self4 dst $self4 proto esp spi 1 mode $1 flag af-unspec $key
	}
	`

var tunnels = map[string]string{
	// As Calico has it, with one link for all other nodes.
	"IPIP": `
		ip link add tunnel6 mtu 1360 up type ip6tnl mode ip6ip6 local $self6 remote $far_self6 encaplimit none
		ip address add $end6 dev tunnel6 nodad
		ip route replace $far_pods6 dev tunnel6
		modprobe ipip
		ip link set tunl0 mtu 1360 up
		ip address add $end4 dev tunl0
		ip route replace $far_pods4 via $far_self4 dev tunl0 onlink`,
	"GRE":    `ip link add tunnel type gre local $self4 remote $far_self4` + useTunnel,
	"Geneve": geneve,
	"GeneveInIPsec": encrypt + geneve + `
		encrypt transport
		ip xfrm policy add src $self4 dst $far_self4 proto 17 dport 6081 dir out tmpl proto esp
		ip xfrm policy add src $far_self4 dst $self4 proto 17 dport 6081 dir in tmpl proto esp`,
	"IPsecLink": encrypt + `
		ip link add tunnel type xfrm dev eth0 if_id 1
		encrypt "tunnel if_id 1"
		for all in 0.0.0.0/0 ::/0; do
			ip xfrm policy add src $all dst $all if_id 1 dir out tmpl src $self4 dst $far_self4 proto esp mode tunnel
			for dir in in fwd; do
				ip xfrm policy add src $all dst $all if_id 1 dir $dir tmpl src $far_self4 dst $self4 proto esp mode tunnel
			done
		done` + useTunnel,
	"WireGuard": `
		key() { printf %32s $1 | base64; }
		ip link add tunnel type wireguard
		key $name | wg set tunnel listen-port 51820 private-key /proc/self/fd/0 \
			peer $(key $far_name | wg pubkey) endpoint $far_self4:51820 allowed-ips $far_pods4,$far_pods6` + useTunnel,
}

func TestTunnels(t *testing.T) {
	for name, script := range tunnels {
		t.Run(name, func(t *testing.T) {
			f := newFabric(t, lab.Options{PodMTU: 1360})
			f.onNodes(t, script)
			f.expectEveryPathWorks(t)
		})
	}
}

func TestAnUplinkInABond(t *testing.T) {
	f := newFabric(t, lab.Options{})
	f.onNodes(t, `
		ip link add upper type bond mode active-backup
		ip link set eth0 down
		ip link set eth0 master upper`+moveUplink)
	f.expectEveryPathWorks(t)
}

func TestAnUplinkOnAVLAN(t *testing.T) {
	f := newFabric(t, lab.Options{})
	f.Router.Exec(t, "bash", "-ec", `
		for port in node1 node2; do
			ip link set $port nomaster
			ip link add $port.7 link $port master switch up type vlan id 7
		done`)
	f.onNodes(t, `ip link add upper link eth0 type vlan id 7`+moveUplink)
	f.expectEveryPathWorks(t)
}

// Node2 takes nothing in clear from Node1's pods, so an answer shows that no short cut skipped the policy.
func TestPodsReachServicesUnderAnIPsecPolicy(t *testing.T) {
	f := newFabric(t, lab.Options{PodMTU: 1360})
	f.onNodes(t, encrypt+`
		encrypt tunnel
		cover() {
			ip xfrm policy add src $1 dst $2 dir out tmpl src $self4 dst $far_self4 proto esp mode tunnel
			for dir in in fwd; do
				ip xfrm policy add src $2 dst $1 dir $dir tmpl src $far_self4 dst $self4 proto esp mode tunnel
			done
		}
		cover $pods4 $far_pods4
		cover $pods6 $far_pods6`)
	paths := slices.DeleteFunc(f.paths(t), func(p path) bool { return p.client != f.local.Host })
	f.Node1.StartSluice(t)
	tryAll(t, paths)
	expect.Output(t, f.Node1.CLI(t, "doctor"), 0, "an IPsec policy could select a Service's packets")
}

func TestFlowOffload(t *testing.T) {
	f := newFabric(t, lab.Options{})
	f.onNodes(t, `
		for link in eth0 veth2; do tc qdisc add dev $link root fq; done
		nft 'table inet fast {
			flowtable flows { hook ingress priority 0; devices = { eth0, veth2 }; }
			chain forward { type filter hook forward priority 5; ct state established flow add @flows; }
		}'`)
	f.expectEveryPathWorks(t)
}
