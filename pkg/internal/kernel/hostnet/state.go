package hostnet

import (
	"net"
	"net/netip"
	"time"

	"github.com/cilium/ebpf"
)

// Programs are the eBPF programs that the node's hooks run.
type Programs struct {
	// Ingress and Egress run first on every link that State lists.
	Ingress, Egress *ebpf.Program
	// Return runs on the ingress of RelayLink.
	Return *ebpf.Program
	// Lookup runs on the node's socket lookups, and RelayLookup on those of the relay's namespace.
	Lookup, RelayLookup *ebpf.Program
}

// State is what eBPF must know about the node's network. It is never changed
// once it has been passed on.
type State struct {
	// Links are those that carry Ingress and Egress. Loopback is one of them.
	Links     []Link
	Addresses []Address
	// IPsec is true while a policy could select a Service's packets.
	IPsec bool
	// RelayIndex is the ifindex of RelayLink. It changes when the link is made anew.
	RelayIndex int
	// BridgeNetfilter says whether br_netfilter shows conntrack the frames that
	// a bridge switches: first for IPv4, then for IPv6.
	BridgeNetfilter [2]bool
	// EstablishedTimeout is how long conntrack remembers a silent TCP connection.
	EstablishedTimeout time.Duration
}

// Link describes one interface.
type Link struct {
	Index int
	Name  string
	// MAC is nil where packets have no Ethernet header. Loopback's is all zeros.
	MAC      net.HardwareAddr
	Loopback bool
	// Bridge is the bridge that the link is a port of, or nil.
	Bridge *Bridge
	// Pod is true where a local pod may be on the other side.
	Pod bool
	// Peer is true for a veth whose other end is in another namespace.
	Peer bool
	// PlainIngress and PlainEgress are true when no other tc program and no
	// shaper sees that direction, on the link or on its bridge.
	PlainIngress, PlainEgress bool
}

// Bridge describes the master of a bridge port.
type Bridge struct {
	Index int
	Name  string
	MAC   net.HardwareAddr
}

// Address is one of the node's own addresses.
type Address struct {
	Addr netip.Addr
	// Link is the name of the interface that holds it.
	Link string
}
