package lab

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice-proxy/sluice/internal/netlab"
)

// The names of a node's links, besides Uplink and each pod's.
const (
	PodBridge = "cni0"
	Tunnel    = "vxlan0"
)

// Node is a host that runs pods and a proxy. As a client or a server it stands
// for hostNetwork pods too.
type Node struct {
	*Host
	// Object is in zone "zone-1" or "zone-2". Change it and Apply it.
	Object *corev1.Node
	// Pods is the node's share of PodNetwork. The upper half is the bridge's.
	Pods Network
	// StateDir and BPFFS are what sluice is given on this node.
	StateDir, BPFFS string

	bridged Network

	mu                      sync.Mutex
	routedPods, bridgedPods int
	proxies                 []*Process
}

func (l *Lab) addNode(t TB, number int) *Node {
	t.Helper()
	name := fmt.Sprintf("node%d", number)
	n := &Node{
		Host:     l.AddNeighbour(t, name, 10+number),
		Pods:     network(fmt.Sprintf("10.244.%d.0/24", number), fmt.Sprintf("fd00:244:0:%d::/64", number)),
		bridged:  network(fmt.Sprintf("10.244.%d.128/25", number), fmt.Sprintf("fd00:244:0:%d::80/121", number)),
		StateDir: filepath.Join(l.Dir, name, "run"),
		BPFFS:    filepath.Join(l.Dir, name, "bpf"),
	}
	n.nodeName = name
	n.Object = n.object(fmt.Sprintf("zone-%d", number))
	unmount, err := netlab.MountBPF(n.BPFFS)
	Must(t, err)
	t.Cleanup(unmount)

	Must(t, n.Forward())
	Must(t, n.Masquerade(PodNetwork.IPv4, PodNetwork.IPv6))
	Must(t, n.DropInvalid())
	if l.options.VXLAN {
		Must(t, n.AddVXLAN(Tunnel, 1, n.IPv4, l.options.overlayMTU(), n.Pods.Nth(0).alone()...))
		l.applyOffloads(t, n.Namespace, Tunnel)
	}
	return n
}

func (n *Node) object(zone string) *corev1.Node {
	return &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{
			Name:        n.Name(),
			Labels:      map[string]string{corev1.LabelHostname: n.Name(), corev1.LabelTopologyZone: zone},
			Annotations: map[string]string{},
		},
		Spec: corev1.NodeSpec{PodCIDR: n.Pods.IPv4.String(), PodCIDRs: n.Pods.Strings()},
		Status: corev1.NodeStatus{Addresses: []corev1.NodeAddress{
			{Type: corev1.NodeInternalIP, Address: n.IPv4.String()},
			{Type: corev1.NodeInternalIP, Address: n.IPv6.String()},
		}},
	}
}

// routeTo lets the node reach another's pods.
func (n *Node) routeTo(t TB, other *Node) {
	t.Helper()
	if !n.lab.options.VXLAN {
		for _, family := range Families {
			Must(t, n.SetRoutes(netlab.Route{To: other.Pods.Prefix(family), Via: other.IP(family)}))
		}
		return
	}
	far, err := other.Link(Tunnel)
	Must(t, err)
	mac := far.Attrs().HardwareAddr
	Must(t, n.AddVXLANPeer(Tunnel, mac, other.IPv4))
	for _, family := range Families {
		gateway := other.Pods.Nth(0).IP(family)
		Must(t, n.SetNeighbour(Tunnel, gateway, mac))
		Must(t, n.SetRoutes(netlab.Route{To: other.Pods.Prefix(family), Via: gateway, Link: Tunnel}))
	}
}

// Owns reports whether one of the node's links holds addr now, as the source of
// a masqueraded flow must be held. Loopback addresses do not count.
func (n *Node) Owns(addr netip.Addr) bool {
	held, _ := n.Netlink().AddrList(nil, netlink.FAMILY_ALL)
	return !addr.IsLoopback() && slices.ContainsFunc(held, func(a netlink.Addr) bool { return a.IP.Equal(addr.AsSlice()) })
}
