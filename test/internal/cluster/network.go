package cluster

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/sluice-proxy/sluice/internal/netlab"
	"github.com/sluice-proxy/sluice/test/lab"
)

// hostNetwork is the Vagrant lab's, with IPv6 added.
var hostNetwork = lab.Network{IPv4: netip.MustParsePrefix("192.168.56.0/24"), IPv6: netip.MustParsePrefix("fd00:56::/64")}

// hostAddresses returns those of a node, or for 0 those of the control plane.
func hostAddresses(index int) lab.Addresses {
	return lab.Addresses{
		IPv4: netip.MustParseAddr(fmt.Sprint("192.168.56.1", index)),
		IPv6: netip.MustParseAddr(fmt.Sprint("fd00:56::1", index)),
	}
}

func hostPrefixes(index int) []netip.Prefix {
	host := hostAddresses(index)
	return []netip.Prefix{
		netip.PrefixFrom(host.IPv4, hostNetwork.IPv4.Bits()), netip.PrefixFrom(host.IPv6, hostNetwork.IPv6.Bits()),
	}
}

func podRanges(index int) lab.Network {
	return lab.Network{
		IPv4: netip.MustParsePrefix(fmt.Sprintf("10.244.%d.0/24", index)),
		IPv6: netip.MustParsePrefix(fmt.Sprintf("fd00:244:0:%d::/64", index)),
	}
}

func newNamespace(t *testing.T, name string) *netlab.Namespace {
	ns, err := netlab.New(name)
	lab.Must(t, err)
	t.Cleanup(ns.Close)
	return ns
}

// connect puts the nodes on a bridge of the control plane's, which is also their gateway to nowhere.
func (c *Cluster) connect(t *testing.T) {
	const bridge = "lan"
	c.Control = newNamespace(t, "control")
	lab.Must(t, c.Control.AddBridge(bridge, 0, hostPrefixes(0)...))
	for index := 1; index <= max(c.options.Nodes, 1); index++ {
		name := fmt.Sprint("node", index)
		node := &Node{Host: &lab.Host{Namespace: newNamespace(t, name), Addresses: hostAddresses(index)}, index: index}
		port, uplink := netlab.End{In: c.Control, Name: name, Bridge: bridge}, netlab.End{
			In: node.Namespace, Name: "eth0", Addresses: hostPrefixes(index),
		}
		lab.Must(t, netlab.Connect(port, uplink, 0))
		lab.Must(t, node.Forward())
		// Without a NAT rule in a family, the kernel would stop translating kube-proxy's connections there.
		lab.Must(t, node.Masquerade(lab.PodNetwork.IPv4, lab.PodNetwork.IPv6))
		c.Nodes = append(c.Nodes, node)
	}
	for _, family := range lab.Families {
		c.route(t, family)
	}
}

func (c *Cluster) route(t *testing.T, family lab.Family) {
	gateway := hostAddresses(0).IP(family)
	// kubeadm wants a default route.
	lab.Must(t, c.Control.SetRoutes(netlab.Route{To: netlab.Everywhere(gateway), Via: c.Nodes[0].IP(family)}))
	for _, node := range c.Nodes {
		toPods := netlab.Route{To: podRanges(node.index).Prefix(family), Via: node.IP(family)}
		lab.Must(t, c.Control.SetRoutes(toPods))
		lab.Must(t, node.SetRoutes(netlab.Route{To: netlab.Everywhere(gateway), Via: gateway}))
		for _, other := range c.Nodes {
			if other != node {
				lab.Must(t, other.SetRoutes(toPods))
			}
		}
	}
}
