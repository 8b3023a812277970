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
	// ErrNoEndpoint is for an endpoint that the kernel's maps do not have, yet or any more.
	ErrNoEndpoint = errors.New("the kernel does not know the endpoint")
	// ErrAnswered means that a connection's endpoint can no longer be changed, because its SYN-ACK has just come.
	ErrAnswered = errors.New("an endpoint has answered already")
)

// Table is the kernel's flow table as the relay uses it. Every method costs
// about one system call and is safe for concurrent use.
type Table interface {
	// Find returns the flow of a packet that reached the relay from either peer.
	Find(protocol model.Protocol, from, to netip.AddrPort) (Flow, error)
	// Connect gives a UDP flow an endpoint, in place of any that it had.
	Connect(flow *Flow, endpoint netip.AddrPort) error
	// Branch makes a second flow for the same client, so that the relay can hear
	// from two endpoints at once. It is never handed off.
	Branch(trunk *Flow, endpoint netip.AddrPort) (Flow, error)
	// Offer asks the kernel to carry the flow, and may be repeated to learn the
	// outcome or change the drain. A UDP flow is taken at once. A TCP flow is
	// taken as soon as each peer has acknowledged all that the other has sent.
	Offer(id FlowID, drain Drain) (Outcome, error)
	// Close lets a TCP flow's record expire soon. eBPF notices an ordinary close by itself, so this is needed only for
	// a flow whose bytes the relay changed, or that timed out.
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
	Waiting         Outcome = "waiting"
	Taken           Outcome = "taken"
	StaysLocalhost  Outcome = "localhost"  // the kernel routes no loopback address off the node
	StaysFragmented Outcome = "fragmented" // a segment came in IP fragments, so eBPF lost count of the bytes
	StaysClosing    Outcome = "closing"    // the connection is ending anyway
	// Only a flow of format 1 can have these three, since its two handshakes could differ.
	StaysHandshake Outcome = "handshake"
	StaysMSS       Outcome = "mss"
	StaysOptions   Outcome = "options"
)

// Pins holds ClientIP affinity where the direct lane reads and writes it too.
// Its methods are safe for concurrent use.
type Pins interface {
	// Pinned returns the client's endpoint, if its pin still holds.
	Pinned(port model.PortID, client netip.Addr) (netip.AddrPort, bool)
	// Pin sets the client's endpoint and restarts its timer.
	Pin(port model.PortID, client netip.Addr, endpoint netip.AddrPort) error
}

// Avoidance passes what the relay has learnt of failing endpoints to the direct lane.
type Avoidance interface {
	// Avoid keeps the client's new direct flows from the endpoint for a while, or until it accepts
	// a connection. The zero address stands for all clients. It is safe for concurrent use.
	Avoid(port model.PortID, endpoint netip.AddrPort, client netip.Addr, duration time.Duration)
}

// Algorithms lets the relay use the direct lane's balancing, so that both lanes share one round-robin position and one
// count of open flows.
type Algorithms interface {
	// Draw returns an endpoint of the set by the port's algorithm, weights and slow start. failed is the endpoint that
	// has just failed the flow, or the zero value, and is returned only if Draw finds no other. Draw is safe for
	// concurrent use.
	Draw(port model.PortID, set model.Set, client netip.Addr, failed netip.AddrPort) (netip.AddrPort, bool)
}

// Cause is how an endpoint failed a flow. The values appear in metrics and in JSON output.
type Cause string

// The causes.
const (
	CauseRefused     Cause = "refused"
	CauseTimedOut    Cause = "timed-out"
	CauseUnreachable Cause = "unreachable"
	// CauseReset is for an endpoint that accepted a connection, and reset it without sending a byte.
	CauseReset Cause = "reset"
	// CauseBlocked is for a SYN that the node's own firewall dropped.
	CauseBlocked Cause = "blocked"
)

// Reports puts what only the relay can see into the kernel's log of failures. It is safe for concurrent use.
type Reports interface {
	// ReportDial records that an endpoint has failed one attempt for the flow.
	ReportDial(id FlowID, endpoint netip.AddrPort, cause Cause)
	// ReportGivingUp records that the relay cannot carry the flow.
	ReportGivingUp(id FlowID)
}

// Sockets are the descriptors that eBPF delivers one family's traffic to.
type Sockets struct {
	// Listener accepts the TCP clients of localhost NodePorts.
	Listener int
	// Node holds sockets of the node, and Relay those of the relay's namespace.
	Node, Relay Receivers
}

// Receivers get the datagrams from either side.
type Receivers struct {
	Clients, Endpoints int
}

// Steering controls whether new flows reach the relay.
type Steering interface {
	// UseFrames hands over a packet socket in the relay's namespace, through which the Kernel's methods send TCP
	// segments. The Kernel owns the socket from then on.
	UseFrames(fd int)
	// Steer delivers the family's relayed traffic to the sockets.
	Steer(family model.Family, sockets Sockets) error
	// Beat keeps the relay lane open for the given time. When that runs out, new
	// flows go direct and the kernel carries the UDP flows that Go had. Zero
	// closes the lane now.
	Beat(valid time.Duration)
	// SetBehind sends new flows and new datagrams direct, and lets the relay finish what it has begun.
	SetBehind(behind bool)
}

// Kernel is all that the relay needs from eBPF.
type Kernel interface {
	Table
	Handshakes
	Pins
	Avoidance
	Algorithms
	Reports
	Steering
}
