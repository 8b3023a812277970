package e2e

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/sluice-proxy/sluice/internal/netlab"
	"github.com/sluice-proxy/sluice/test/lab"
)

func TestAVXLANTunnel(t *testing.T) {
	t.Parallel()
	newFabric(t, lab.Options{VXLAN: true, PodMTU: 1450}).expectEveryPathWorks(t)
}

func TestAnUplinkInABridge(t *testing.T) {
	t.Parallel()
	f := newFabric(t, lab.Options{})
	// br_netfilter would bridge a NodePort's packet back to the port that it came from, and lose it under any proxy.
	f.onNodes(t, `
		ip link add upper type bridge mcast_snooping 0
		for setting in /proc/sys/net/bridge/bridge-nf-call-ip{,6}tables; do [[ ! -e $setting ]] || echo 0 >$setting; done
		ip link set eth0 master upper`+moveUplink)
	f.expectEveryPathWorks(t)
}

// In a cloud, a pod may have its address from a second uplink, which takes no other source.
func TestAPodWithAnUplinkOfItsOwn(t *testing.T) {
	t.Parallel()
	f := newFabric(t, lab.Options{})
	lab.Must(t, f.Node1.SetSysctls("net.ipv4.conf.all.arp_ignore=1", "net.ipv4.conf.all.arp_announce=2"))
	second := lab.NodeNetwork.Nth(111)
	addresses := []netip.Prefix{netlab.Only(second.IPv4), netlab.Only(second.IPv6)}
	lab.Must(t, netlab.Connect(netlab.End{In: f.Router.Namespace, Name: "second", Bridge: "switch"},
		netlab.End{In: f.Node1.Namespace, Name: "eth1", Addresses: addresses}, 0))
	f.Router.Exec(t, "ip", "link", "set", "second", "type", "bridge_slave", "hairpin", "off")
	f.Router.Nft(t, fmt.Sprintf(`table netdev cloud { chain check { type filter hook ingress device second priority 0
		ip saddr != %s drop
		ip6 saddr != { %s, fe80::/10 } ip6 daddr != ff00::/8 drop
	}; }`, f.local.IPv4, f.local.IPv6))
	// The network plugin sends the replies of a NodePort back by the first uplink, as it must for kube-proxy.
	f.Node1.Nft(t, `table inet plugin { chain mangle { type filter hook prerouting priority mangle
		iifname "eth0" fib daddr type local ct mark set ct mark | 0x80
		iifname "veth*" meta mark set ct mark & 0x80
	}; }`)
	for _, family := range lab.Families {
		pod := f.local.IP(family)
		lab.Must(t, f.Node1.SetRoutes(
			netlab.Route{To: lab.NodeNetwork.Prefix(family), Link: "eth1", Table: 2},
			netlab.Route{To: netlab.Everywhere(pod), Via: f.Router.IP(family), Table: 2},
			netlab.Route{To: f.Node2.Pods.Prefix(family), Via: f.Node2.IP(family), Table: 2}))
		version := map[lab.Family]string{lab.IPv4: "-4", lab.IPv6: "-6"}[family]
		f.Node1.Exec(t, "ip", version, "rule", "add", "priority", "512", "to", pod.String(), "lookup", "main")
		f.Node1.Exec(t, "ip", version, "rule", "add", "priority", "1024", "fwmark", "0x80/0x80", "lookup", "main")
		f.Node1.Exec(t, "ip", version, "rule", "add", "priority", "1536", "from", pod.String(), "lookup", "2")
	}
	f.expectEveryPathWorks(t)
}

// The bandwidth plugin shapes what a pod sends by lending it to an ifb link.
func TestAPodWithABandwidthLimit(t *testing.T) {
	t.Parallel()
	f := newFabric(t, lab.Options{})
	f.Node1.Exec(t, "bash", "-ec", "link="+f.local.NodeLink+`
		ip link add shaper up type ifb
		for shaped in $link shaper; do tc qdisc add dev $shaped root tbf rate 10gbit burst 1mb latency 50ms; done
		tc qdisc add dev $link ingress
		tc filter add dev $link parent ffff: protocol all u32 match u32 0 0 action mirred egress redirect dev shaper`)
	remote := f.Service("measured", f.remote.Serve(t, 8081))
	f.Apply(t, remote)
	f.expectEveryPathWorks(t)

	conn, _ := f.Node1.OpenInKernel(t, f.local.Host, lab.TCP, remote.ClusterIP(lab.IPv4))
	expectShaped(t, f.Node1, "shaper", conn)
	expectShaped(t, f.Node1, f.local.NodeLink, conn)
}

func TestUnusualNodes(t *testing.T) {
	t.Parallel()
	for name, script := range map[string]string{
		"IPv4 routes by IPv6 neighbours": `
			ip route replace $far_pods4 via inet6 $far_self6 dev eth0
			ip route replace default via inet6 $router6 dev eth0`,
		"a group of next hops": `
			for id in 1 2; do ip nexthop add id $id via $far_self4 dev eth0; done
			ip nexthop add id 3 group 1/2
			ip route replace $far_pods4 nhid 3`,
		"packets merged on arrival": `
			for link in eth0 veth2; do ethtool -K $link gro on rx-udp-gro-forwarding on tso off gso off; done`,
		"strict conntrack": `
			echo 0 >/proc/sys/net/netfilter/nf_conntrack_tcp_loose
			for hook in input output; do
				nft "table inet strict { chain $hook { type filter hook $hook priority 0; ct state invalid drop; }; }"
			done`,
		"a masquerade of all that goes to other nodes' pods": `
			iptables -t nat -A POSTROUTING ! -s $pods4 -d $far_pods4 -j MASQUERADE --random-fully
			ip6tables -t nat -A POSTROUTING ! -s $pods6 -d $far_pods6 -j MASQUERADE --random-fully`,
		"SYN cookies": `echo 2 >/proc/sys/net/ipv4/tcp_syncookies`,
		"a source check on pods' links": `
			for tool in iptables ip6tables; do $tool -t raw -A PREROUTING -i veth+ -m rpfilter --validmark --invert -j DROP; done`,
	} {
		t.Run(name, func(t *testing.T) {
			f := newFabric(t, lab.Options{})
			f.onNodes(t, script)
			f.expectEveryPathWorks(t)
		})
	}
}

func TestAFirewallThatChecksTheReversePath(t *testing.T) {
	t.Parallel()
	f := newFabric(t, lab.Options{})
	f.Node1.Nft(t, `table inet firewall { chain early { type filter hook prerouting priority 10
		icmpv6 type nd-neighbor-solicit accept
		fib saddr . mark . iif oif missing drop
	}; }`)
	f.Node1.Exec(t, "iptables", "-t", "mangle", "-A", "PREROUTING", "-m", "rpfilter", "--validmark", "--invert", "-j",
		"DROP")
	f.expectEveryPathWorks(t)
}

func TestANodeWithOneFamily(t *testing.T) {
	t.Parallel()
	for family, script := range map[lab.Family]string{
		lab.IPv4: "for link in all default; do echo 1 >/proc/sys/net/ipv6/conf/$link/disable_ipv6; done",
		lab.IPv6: "for link in eth0 veth2; do ip -4 address flush dev $link; done",
	} {
		t.Run(string(family), func(t *testing.T) {
			f := newFabric(t, lab.Options{})
			f.Node1.Exec(t, "bash", "-ec", script)
			paths := slices.DeleteFunc(f.paths(t), func(p path) bool { return lab.FamilyOf(p.to.Addr()) != family })
			f.Node1.StartSluice(t)
			tryAll(t, paths)
		})
	}
}
