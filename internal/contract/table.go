// Package contract holds the types and interfaces between the control plane and the Go data plane.
package contract

import (
	"errors"
	"net/netip"
	"time"

	"github.com/sluice-proxy/sluice/internal/model"
)

// Errors of a Table.
var (
	ErrNoFlow = errors.New("no such flow")
	ErrNoPort = errors.New("no free source port")
	ErrFull   = errors.New("the flow table is full")
	// ErrFrontend refuses an endpoint that is itself a frontend.
	ErrFrontend = errors.New("the endpoint is a Service address")
)

// FlowID names one flow. It stays valid across a takeover.
type FlowID uint64

// Slot returns the flow's place in the table, which later flows will reuse.
func (id FlowID) Slot() uint32 { return uint32(id) }

// Tag is what the relay gives as the transmit time (SCM_TXTIME) of each datagram
// for the flow's endpoint. By it eBPF knows the datagram after netfilter has
// masqueraded it. As a time it lies in the past, so it delays nothing.
func (id FlowID) Tag() uint64 { return uint64(id.Slot()) + 1 }

// Flow is the kernel's record of a flow. eBPF makes it from the first packet,
// before the relay sees anything.
type Flow struct {
	ID               FlowID
	Client, Frontend netip.AddrPort
	// Port and Set say which endpoints the traffic policy allows this client.
	Port model.PortID
	Set  model.Set
	// Source and Endpoint are the two ends of the relay's own leg. They are not
	// valid until the flow has an endpoint.
	Source, Endpoint netip.AddrPort
	// InKernel is true once eBPF carries the flow.
	InKernel bool
	// Clashed is true when netfilter masqueraded the relay's leg onto a port that
	// another flow has. Nothing gets through until the next Connect.
	Clashed bool
}

// Table is the kernel's flow table as the relay uses it. Every method costs
// about one system call and is safe for concurrent use.
type Table interface {
	// Find returns the flow of a packet that reached the relay: one from the
	// client to the frontend, or one from the endpoint to the source.
	Find(protocol model.Protocol, from, to netip.AddrPort) (Flow, error)
	// Connect gives the flow an endpoint, in place of any that it had, and
	// reserves the source to speak from. That is normally the client's address:
	// eBPF masquerades it on the way out where the Service calls for that.
	Connect(id FlowID, endpoint netip.AddrPort) (source netip.AddrPort, err error)
	// Branch makes a second flow for the same client, so that the relay can hear
	// from two endpoints at once. It is never handed off.
	Branch(id FlowID, endpoint netip.AddrPort) (Flow, error)
	// Offer asks the kernel to carry the flow, and may be repeated to learn the
	// outcome or change the drain. A UDP flow is taken at once. A TCP flow is
	// taken as soon as each peer has acknowledged all that the other has sent.
	Offer(id FlowID, drain Drain) (Outcome, error)
	// Settle says that the sockets of a taken TCP flow are closed.
	Settle(id FlowID) error
	// Close lets a TCP flow expire soon. The table sees an ordinary end by
	// itself; this is for a flow whose bytes the relay changed, or that timed out.
	Close(id FlowID) error
}

// Drain holds back busy senders, by closing the TCP window that they see, so
// that a stream which is never quiet can empty the relay. The zero value holds
// back no one, and reopens a window that an earlier Offer closed.
type Drain struct {
	Client, Endpoint bool
	// When both are held, one goes first, and the other is held only once the
	// first one's bytes are through. Holding both at once would stall an echo.
	EndpointFirst bool
}

// Outcome is the answer to an Offer.
type Outcome string

// Every outcome after Taken is final: the flow stays in Go for that reason.
const (
	Waiting        Outcome = "waiting"
	Taken          Outcome = "taken"
	StaysLocalhost Outcome = "localhost" // eBPF cannot deliver to a loopback address
	StaysHandshake Outcome = "handshake" // eBPF did not see both handshakes
	StaysMSS       Outcome = "mss"       // one peer's segments are too large for the other
	StaysOptions   Outcome = "options"   // only one leg has timestamps or SACK
	StaysClosing   Outcome = "closing"   // the connection is ending anyway
)

// Pins holds ClientIP affinity where the direct lane reads and writes it too.
// Its methods are safe for concurrent use.
type Pins interface {
	// Pinned returns the client's endpoint, if its pin still holds.
	Pinned(port model.PortID, client netip.Addr) (netip.AddrPort, bool)
	// Pin sets the client's endpoint and restarts its timer.
	Pin(port model.PortID, client netip.Addr, endpoint netip.AddrPort) error
}

// Sockets are the descriptors that eBPF delivers one family's traffic to.
type Sockets struct {
	// Listener accepts TCP clients.
	Listener int
	// Clients and Endpoints receive the datagrams from either side.
	Clients, Endpoints int
}

// Steering controls whether new flows reach the relay.
type Steering interface {
	// Steer delivers the family's relayed traffic to the sockets.
	Steer(family model.Family, sockets Sockets) error
	// Beat keeps the relay lane open for the given time. When that runs out, new
	// flows go direct and the kernel carries the UDP flows that Go had. Zero
	// closes the lane now.
	Beat(valid time.Duration)
}

// Kernel is all that the relay needs from eBPF.
type Kernel interface {
	Table
	Pins
	Steering
}
