package e2e

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/netlab"
	"github.com/sluice-proxy/sluice/internal/netlab/echo"
	"github.com/sluice-proxy/sluice/test/lab"
)

// neighbourhood is a node with each kind of client, and a Service for each kind of endpoint.
type neighbourhood struct {
	*lab.Lab
	pod      *lab.Pod
	clients  []*lab.Host
	services []*lab.Service
}

func newNeighbourhood(t *testing.T) *neighbourhood {
	l := lab.New(t, lab.Options{})
	n := &neighbourhood{Lab: l, pod: l.Node1.AddPod(t, "routed")}
	n.clients = []*lab.Host{n.pod.Host, l.Node1.AddBridgedPod(t, "bridged").Host, l.Node1.Host, l.Outside}
	for _, host := range []*lab.Host{l.Node1.AddBridgedPod(t, "local").Host, l.Node2.AddPod(t, "remote").Host,
		l.Node1.Host, l.AddNeighbour(t, "external", 50)} {
		n.services = append(n.services, l.Service(host.Name(), host.Serve(t, 8080)).WithNodePort())
		l.Apply(t, n.services[len(n.services)-1])
	}
	return n
}

func (n *neighbourhood) expectEverythingWorks(t *testing.T) {
	t.Helper()
	flows := map[*lab.Conn]lab.Reply{}
	for _, client := range n.clients {
		for _, service := range n.services {
			eachKind(func(protocol lab.Protocol, family lab.Family) {
				for _, to := range []netip.AddrPort{service.ClusterIP(family), service.NodePort(n.Node1.IP(family))} {
					conn, reply := client.Open(t, protocol, to)
					flows[conn] = reply
				}
			})
		}
	}
	for range 4 {
		for conn, reply := range flows {
			lab.Expect(t, conn, reply)
		}
	}
}

// expectAllRelayed allows for the node's datagrams to an endpoint on itself, which always go direct.
func (n *neighbourhood) expectAllRelayed(t *testing.T) {
	t.Helper()
	const toItself = 4
	metrics := n.Node1.Metrics(t)
	if byLink := metrics.Sum("sluice_diverted_flows_total", "reason=link"); byLink > toItself ||
		metrics.Sum("sluice_diverted_flows_total") > byLink {
		t.Errorf("%v flows were diverted, %v of them for their link", metrics.Sum("sluice_diverted_flows_total"), byLink)
	}
}

func TestStrictSourceChecks(t *testing.T) {
	eachCarrier(t, func(t *testing.T, flag string) {
		n := newNeighbourhood(t)
		lab.Must(t, n.Node1.SetSysctls("net.ipv4.conf.all.rp_filter=1", "net.ipv4.conf.all.src_valid_mark=1"))
		n.Node1.StartSluice(t, flag)
		n.expectEverythingWorks(t)
		n.expectAllRelayed(t)
	})
}

// The rules are those that kube-proxy needs too.
func TestAFirewallThatDropsByDefault(t *testing.T) {
	eachCarrier(t, func(t *testing.T, flag string) {
		n := newNeighbourhood(t)
		n.Node1.Nft(t, fmt.Sprintf(`table inet firewall {
			chain input { type filter hook input priority 0; policy drop
				ct state invalid drop; ct state established,related accept; iif lo accept; meta l4proto icmpv6 accept
				th dport 8080 accept
			}
			chain forward { type filter hook forward priority 0; policy drop
				ct state established,related accept; meta l4proto icmpv6 accept
				ip saddr %[1]s accept; ip daddr %[1]s accept; ip6 saddr %[2]s accept; ip6 daddr %[2]s accept
				th dport 8080 accept
			}
		}`, lab.PodNetwork.IPv4, lab.PodNetwork.IPv6))
		n.Node1.StartSluice(t, flag)
		n.expectEverythingWorks(t)
		n.expectAllRelayed(t)
	})
}

// The rules are of the kind that the portmap plugin and flannel write.
func TestHostPortsAndRandomMasquerading(t *testing.T) {
	eachCarrier(t, func(t *testing.T, flag string) {
		n := newNeighbourhood(t)
		n.pod.Serve(t, 7000)
		n.Node1.Nft(t, fmt.Sprintf(`table ip cni {
			chain prerouting { type nat hook prerouting priority -100; fib daddr type local tcp dport 7777 dnat to %[1]s:7000; }
			chain postrouting { type nat hook postrouting priority 90
				meta mark & 0x2000 != 0 masquerade
				ip saddr %[2]s ip daddr != %[2]s masquerade fully-random
			}
		}`, n.pod.IPv4, lab.PodNetwork.IPv4))
		n.Node1.StartSluice(t, flag)
		n.expectEverythingWorks(t)
		if reply := n.Outside.Ask(t, lab.TCP, n.Node1.At(lab.IPv4, 7777)); reply.Server != "routed" ||
			reply.Source.Addr() != n.Outside.IPv4 {
			t.Errorf("the host port gave %+v", reply)
		}
	})
}

func TestASidecarSeesTheClusterIP(t *testing.T) {
	t.Parallel()
	n := newNeighbourhood(t)
	n.Node1.StartSluice(t)
	to := n.services[1].ClusterIP(lab.IPv4)
	n.pod.Nft(t, `table ip mesh { chain output { type nat hook output priority -100; tcp dport 80 tcp sport != 15000 redirect to 15001; }; }`)
	sidecar, err := n.pod.ListenTCP(lab.Loopback.At(lab.IPv4, 15001))
	lab.Must(t, err)
	defer sidecar.Close()
	app, err := n.pod.Dial(lab.TCP, to, lab.Patience)
	lab.Must(t, err)
	defer app.Close()
	caught, err := sidecar.AcceptTCP()
	lab.Must(t, err)
	defer caught.Close()

	if original := originalDestination(t, caught); original != to {
		t.Errorf("the sidecar sees %s, want %s", original, to)
	}
	openFrom(t, n.pod.Host, lab.TCP, 15000, to)
}

func originalDestination(t *testing.T, conn *net.TCPConn) netip.AddrPort {
	file, err := conn.File()
	lab.Must(t, err)
	defer file.Close()
	// The option is a sockaddr_in, which this structure is large enough for.
	raw, err := unix.GetsockoptIPv6Mreq(int(file.Fd()), unix.SOL_IP, unix.SO_ORIGINAL_DST)
	lab.Must(t, err)
	addr := (*unix.RawSockaddrInet4)(unsafe.Pointer(raw))
	return netip.AddrPortFrom(netip.AddrFrom4(addr.Addr), uint16(raw.Multiaddr[2])<<8|uint16(raw.Multiaddr[3]))
}

func TestANodeLocalDNSCacheKeepsItsAddress(t *testing.T) {
	t.Parallel()
	n := newNeighbourhood(t)
	n.Node1.StartSluice(t)
	to := n.services[1].ClusterIP(lab.IPv4)
	lab.Must(t, n.Node1.AddBridge("nodelocaldns", 0, netlab.Only(to.Addr())))
	cache, err := echo.Serve(n.Node1.Namespace, "cache", to)
	lab.Must(t, err)
	defer cache.Close()
	for _, protocol := range lab.Protocols {
		n.pod.Await(t, protocol, to, "cache")
	}
	lab.Must(t, n.Node1.DeleteLink("nodelocaldns"))
	n.pod.Await(t, lab.UDP, to, "remote")
}

// A tool such as kube-vip or keepalived gives the address to one node's link.
func TestALoadBalancerIPThatTheNodeHolds(t *testing.T) {
	eachCarrier(t, func(t *testing.T, flag string) {
		n := newNeighbourhood(t)
		for _, service := range n.services {
			n.Apply(t, service.WithLoadBalancer())
			for _, family := range lab.Families {
				// The address is deprecated, or IPv6 would take it as the source of masqueraded flows.
				held := netlab.Only(service.LoadBalancerIP(family).Addr()).String()
				n.Node1.Exec(t, "ip", "address", "add", held, "dev", lab.Uplink, "preferred_lft", "0", "nodad")
			}
		}
		n.Node1.StartSluice(t, flag)
		var paths []path
		for _, client := range n.clients {
			for _, service := range n.services {
				eachKind(func(protocol lab.Protocol, family lab.Family) {
					paths = append(paths, path{client, protocol, service.LoadBalancerIP(family), service})
				})
			}
		}
		tryAll(t, paths)
	})
}

func TestAShaperSeesHandedOffFlows(t *testing.T) {
	t.Parallel()
	n := newNeighbourhood(t)
	n.Node1.Exec(t, "tc", "qdisc", "add", "dev", n.pod.NodeLink, "root", "tbf", "rate", "10gbit", "burst", "1mb",
		"latency", "50ms")
	n.Node1.StartSluice(t)
	conn, _ := n.Node1.OpenInKernel(t, n.pod.Host, lab.TCP, n.services[1].ClusterIP(lab.IPv4))
	expectShaped(t, n.Node1, n.pod.NodeLink, conn)
}

func expectShaped(t *testing.T, node *lab.Node, link string, conn *lab.Conn) {
	t.Helper()
	sent := func() (bytes int) {
		_, figures, _ := strings.Cut(node.Exec(t, "tc", "-s", "qdisc", "show", "dev", link, "root"), "Sent ")
		_, err := fmt.Sscan(figures, &bytes)
		lab.Must(t, err)
		return bytes
	}
	before := sent()
	lab.Must(t, conn.Stream(1, 1_000_000))
	if shaped := sent() - before; shaped < 1_000_000 {
		t.Errorf("the shaper on %s saw %d bytes of 1,000,000", link, shaped)
	}
}

func TestLinksComeAndDamageIsRepaired(t *testing.T) {
	t.Parallel()
	n := newNeighbourhood(t)
	n.Node1.StartSluice(t, "--handoff=false")
	to := n.services[1].ClusterIP(lab.IPv4)
	n.Node1.AddPod(t, "late").Await(t, lab.TCP, to)
	n.Node1.AddBridgedPod(t, "later").Await(t, lab.UDP, to)

	for part, damage := range map[string][]string{
		"table":      {"nft", "delete", "table", "inet", "sluice"},
		"link":       {"ip", "link", "delete", "sluice-relay"},
		"attachment": {"find", n.Node1.BPFFS, "-type", "f", "-path", "*/links/*", "-delete"},
	} {
		before := n.Node1.Metrics(t).Sum("sluice_repairs_total", "part="+part)
		n.Node1.Exec(t, damage[0], damage[1:]...)
		n.Node1.AwaitMetric(t, before+1, "sluice_repairs_total", "part="+part)
		for _, protocol := range lab.Protocols {
			n.pod.Await(t, protocol, to)
			n.Node1.Await(t, protocol, to)
		}
		conn, _ := n.pod.Open(t, lab.TCP, to)
		n.Node1.AwaitCarrier(t, conn.Source(), "relay", nil)
	}
}
