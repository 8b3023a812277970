// Package contract holds the types and interfaces between the control plane and the Go data plane.
package contract

import (
	"net/netip"

	"github.com/sluice-proxy/sluice/internal/model"
)

// FlowID names one flow. It stays valid across a takeover.
type FlowID uint64

// currentFormat is a bit that is set in every ID that eBPF makes. Clearing it can therefore mark an ID as one of format
// 1, the map layout of the first release.
const currentFormat FlowID = 1 << 32

// InFormat1 marks the ID as one from a daemon of format 1, whose flows are in a table of their own.
func (id FlowID) InFormat1() FlowID { return id &^ currentFormat }

// Format1 undoes InFormat1, and reports whether the ID had that mark.
func (id FlowID) Format1() (FlowID, bool) { return id | currentFormat, id&currentFormat == 0 }

// Flow is the kernel's record of a flow. eBPF makes it from the first packet,
// before the relay sees anything.
type Flow struct {
	ID               FlowID
	Client, Frontend netip.AddrPort
	// Port and Set say which endpoints the traffic policy allows this client.
	Port model.PortID
	Set  model.Set
	// Endpoint is not valid until the flow has one.
	Endpoint netip.AddrPort
	// Attempt counts the times that the relay has given the flow an endpoint.
	Attempt uint8
	// LastAttempt is true if the endpoint's refusal would go to the client.
	LastAttempt bool
	// FromNode is true if the client is a socket of the node. Unless the frontend is a
	// localhost NodePort, netfilter has then chosen the flow's first endpoint.
	FromNode bool
	// Rescued is true of a direct flow whose SYN was refused or went unanswered. The relay retries its handshake, and
	// never carries its data.
	Rescued bool
	// Held is true while eBPF keeps the client's SYN back, so that no endpoint is being dialled.
	Held bool
	// Proxy is the version of the PROXY header that the endpoint is to get.
	Proxy model.ProxyVersion
	// InKernel is true once eBPF carries the flow.
	InKernel bool
	// Link is the ifindex of the link on which the client's packets are captured.
	Link uint32
	// ReachedPod is true once a DNS reply has left by Link, provided that Link leads to a pod.
	ReachedPod bool
	// ToClient and ToEndpoint say how the relay sends to each peer. That peer's own
	// packets arrive with the two addresses swapped.
	ToClient, ToEndpoint Route
}

// IsLocalhost reports whether the frontend is a localhost NodePort. No such flow can
// leave the relay, since the kernel routes no loopback address off the node.
func (f *Flow) IsLocalhost() bool { return f.Frontend.Addr().IsLoopback() }

// Route is how the relay addresses the packets for one peer.
//
// The relay stands on one side of conntrack's NAT and translates nothing. For a pod it
// stands before the NAT, so To is the frontend on the way to the endpoint. For a client
// on the node it stands after it.
type Route struct {
	From, To netip.AddrPort
	// OnNode is true if the packets leave a socket of the node. All others leave the relay's namespace.
	OnNode bool
	// MTU is that of the link on which the peer's packets were captured.
	MTU uint16
	// Transmits is true if eBPF sends the packets straight out of that link. They then skip the IP stack, so the relay
	// must itself fragment those that exceed the MTU.
	Transmits bool
	Label     Label
}

// Label takes the place of the two MAC addresses in a frame that is built by hand.
// It tells eBPF the flow, and the side in whose name the frame is sent.
type Label [12]byte

// RelayLinkIndex is the ifindex of the link that leads out of the relay's namespace. It is fixed, so it stays valid
// when the link is recreated. It is high because each loaded tunnel module puts a link into every new namespace, and
// those take the lowest indexes.
const RelayLinkIndex = 1000
