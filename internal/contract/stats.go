package contract

import (
	"time"

	"github.com/sluice-proxy/sluice/internal/model"
)

// Stats are the relay's figures since the process started. Fields of type
// uint64 only grow, and fields of type int are gauges. Every map but Held
// has a small fixed set of keys, all of them always present.
type Stats struct {
	// LaneOpen is false while the relay is stopped or can take no more.
	LaneOpen bool
	// Delay is how long work has lately waited for the slowest event loop. Behind is
	// true while that keeps the lane closed.
	Delay    time.Duration
	Behind   bool
	TCP, UDP Traffic
	// DialRetries counts dials that moved on to another endpoint.
	DialRetries uint64
	// Skips counts the times that a failing endpoint was set aside, and Skipped
	// is how many are set aside now.
	Skips   uint64
	Skipped int
	// Stays counts the TCP flows that cannot be handed off, by final Outcome.
	Stays map[Outcome]uint64
	// Drains counts the times that a busy sender was held back for a hand-off.
	Drains uint64
	// Failures counts the connections reset and the datagrams dropped.
	Failures map[Failure]uint64
	// Overloads counts the times that the relay closed the lane.
	Overloads uint64
	// Evictions counts the UDP flows that left a full client cache.
	Evictions uint64
	// Buffered is the number of bytes held for slow readers.
	Buffered  int
	DNS       DNSStats
	Localhost map[model.Family]Localhost
	// Held counts the connections that wait for an endpoint now, for each Service that has any.
	// HoldsServed and HoldsFailed count those that have waited, by how that ended.
	Held                     map[model.ServiceName]int
	HoldsServed, HoldsFailed uint64
}

// Traffic is what the relay did for one protocol.
type Traffic struct {
	Flows, Handoffs uint64
	// BytesOut is the clients' payload, and BytesIn the endpoints'.
	BytesOut, BytesIn uint64
	// Active is the number of connections in Go, or of flows in the client
	// cache. Capacity is the most that there can be.
	Active, Capacity int
}

// Localhost describes one family's localhost NodePorts.
type Localhost struct {
	// Served is the number of ports that the relay answers on, and Held the
	// number that a host process keeps.
	Served, Held int
	// Conflicts counts the times that a port was found to be held.
	Conflicts uint64
	// Flows counts the flows to them, and Failures those that failed.
	Flows, Failures uint64
}

// Failure is why the relay gave up on a flow. The values appear in metrics.
type Failure string

// The failures.
const (
	FailedNoFlow       Failure = "no-flow"       // the flow table does not know the client
	FailedNoEndpoint   Failure = "no-endpoint"   // the last endpoint went after the first packet
	FailedDial         Failure = "dial"          // every attempt failed
	FailedNoPort       Failure = "no-port"       // no source port was free
	FailedOverload     Failure = "overload"      // out of descriptors, memory or table space
	FailedClientShare  Failure = "client-share"  // one client holds too much of the relay
	FailedEndpointGone Failure = "endpoint-gone" // the endpoint left its Service and is silent
	FailedSend         Failure = "send"          // the kernel refused a datagram
	FailedShutdown     Failure = "shutdown"      // the grace period ran out
)

// Failures returns every Failure.
func Failures() []Failure {
	return []Failure{
		FailedNoFlow, FailedNoEndpoint, FailedDial, FailedNoPort, FailedOverload,
		FailedClientShare, FailedEndpointGone, FailedSend, FailedShutdown,
	}
}

// Stays returns every Outcome that keeps a flow in Go.
func Stays() []Outcome {
	return []Outcome{StaysLocalhost, StaysFragmented, StaysHandshake, StaysMSS, StaysOptions, StaysClosing}
}
