package hostnet

import (
	"net"
	"net/netip"

	"github.com/cilium/ebpf"
)

// TurnLink is the veth that turns the node's own Service traffic round. eBPF
// sends a packet out of its peer, and the packet enters the stack here as if it
// had come from outside.
const (
	TurnLink     = "sluice0"
	TurnLinkPeer = "sluice1"
)

// Programs are the eBPF programs that the node's hooks run.
type Programs struct {
	// Ingress and Egress run first on every link that State lists.
	Ingress, Egress *ebpf.Program
	// TurnIngress runs on TurnLink, and LoopbackEgress on lo.
	TurnIngress, LoopbackEgress *ebpf.Program
	// Lookup runs on the namespace's socket lookups.
	Lookup *ebpf.Program
}

// State is what eBPF must know about the node's network. It is never changed
// once it has been passed on.
type State struct {
	// Links are those that carry Ingress and Egress.
	Links     []Link
	Addresses []Address
	Turn      Turn
	// IPsec is true while a policy could select a Service's packets. A short cut would skip it.
	IPsec bool
	// Ruleless is true while no rule delivers marked IPv4 packets.
	Ruleless bool
}

// Link describes one interface.
type Link struct {
	Index int
	Name  string
	// MAC is nil where packets have no Ethernet header.
	MAC net.HardwareAddr
	MTU int
	// Bridge is the bridge that the link is a port of, or nil.
	Bridge *Bridge
	// Source4 and Source6 masquerade what leaves by this link: its own primary
	// address, its bridge's, or failing that another link's. Either may be invalid.
	Source4, Source6 netip.Addr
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

// Turn locates the two ends of TurnLink.
type Turn struct {
	Index, PeerIndex int
	MAC              net.HardwareAddr
}
