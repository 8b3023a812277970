package contract

import (
	"net/netip"
	"time"
)

// Handshakes lets the relay conduct TCP handshakes, which are made of the peers' own
// segments: eBPF holds one back and reports it, and the relay has it sent on.
type Handshakes interface {
	// HandshakeEvents returns a descriptor that is readable while NextHandshake has an event.
	HandshakeEvents() int
	// NextHandshake fills in the oldest event, and reports whether there was one.
	NextHandshake(event *Handshake) bool
	// Dial gives the flow an endpoint in place of any that it had, and sends the client's SYN there.
	Dial(id FlowID, syn *Header, attempt Attempt) (Flow, error)
	// Hold takes the flow's endpoint away, and keeps the client's SYN back for the given duration.
	Hold(id FlowID, duration time.Duration) (Flow, error)
	// GiveUp has the node refuse the client's SYN, as it does for a Service without endpoints.
	GiveUp(id FlowID, syn *Header) error
	// ClientConfirmed reports whether the client of a spliced connection has acknowledged the SYN-ACK.
	ClientConfirmed(id FlowID) (bool, error)
	// Splice sends the peers' segments to the relay's sockets from now on, and passes the
	// endpoint's SYN-ACK to the client.
	Splice(id FlowID, synAck *Header) error
	// SendDirect leaves the rest of a handshake to the kernel. If held is not nil, it is the SYN or SYN-ACK that eBPF
	// held back, and SendDirect forwards it.
	SendDirect(id FlowID, held *Header, why Diversion) error
	// Admit lets the SYN of a localhost NodePort reach the relay's listener. source and endpoint are the two ends of
	// the connection that the relay has opened to the endpoint on the client's behalf.
	Admit(id FlowID, syn *Header, source, endpoint netip.AddrPort) error
	// Refuse has the node reset the SYN of a localhost NodePort.
	Refuse(id FlowID, syn *Header) error
	// Progress says what has become of the flow's latest SYN.
	Progress(id FlowID) Progress
	// ClientWaits reports whether the client of a localhost NodePort still has its socket.
	ClientWaits(id FlowID) bool
	// RescueOverdue makes a Rescued event of each direct flow whose SYN has waited for a tenth of a second.
	RescueOverdue()
}

// Progress is what has become of a SYN.
type Progress uint8

const (
	// Settled means that an endpoint has answered, or the flow is no longer the relay's to dial.
	Settled Progress = iota
	// Blocked means that the node's own firewall has dropped the SYN.
	Blocked
	// Lost means that the endpoint has not answered the SYN, but has accepted other connections since it was sent.
	Lost
	// Unanswered means that the endpoint has accepted no connection at all since the SYN was sent.
	Unanswered
)

// HandshakeKind says what has happened in a handshake.
type HandshakeKind uint8

// The kinds of event.
const (
	// Opened reports a client's SYN. It is held back, unless the flow has an endpoint already.
	Opened HandshakeKind = iota
	// Accepted reports the endpoint's SYN-ACK, which is held back.
	Accepted
	// Refused reports a reset or an ICMP error. eBPF passes it on to the client only on the last attempt.
	Refused
	// AcceptedInKernel reports a SYN-ACK that eBPF has passed straight to the client, because the flow was rescued or
	// cannot be relayed. The kernel carries the connection.
	AcceptedInKernel
	// Rescued reports the SYN of a direct flow, which is overdue or has been refused. It has been sent already.
	Rescued
)

// Handshake is an event in the handshake of a flow.
type Handshake struct {
	Kind HandshakeKind
	Flow Flow
	// Waited is how long ago the client's SYN came, for Opened and Rescued.
	Waited time.Duration
	// Age is how long ago the client's first SYN came.
	Age time.Duration
	// Header is that of the SYN or the SYN-ACK.
	Header Header
	// Client and Endpoint are what each peer announced in its SYN, as far as it has sent one.
	Client, Endpoint Announcement
}

// Header is a TCP header with its options.
type Header struct {
	Size  uint8
	Bytes [60]byte
}

// Announcement holds the numbers and options of a SYN or a SYN-ACK.
type Announcement struct {
	ISN                      uint32
	Window, MSS              uint16
	Scale                    uint8
	Scales, SACK, Timestamps bool
}

// Attempt is one try at an endpoint.
type Attempt struct {
	Endpoint netip.AddrPort
	// Timeout is how long the relay will wait for this endpoint. If the relay has still not acted well after that, eBPF
	// sends the flow direct.
	Timeout time.Duration
	// Last makes eBPF pass the endpoint's refusal on to the client.
	Last bool
	// ProxySize is the length of the flow's PROXY header. eBPF lowers the SYN's sequence number by that much, so that
	// the header fits in front of the client's first byte.
	ProxySize uint8
}

// Diversion is why a flow of the relay lane goes direct.
type Diversion uint8

// The diversions.
const (
	// Undiverted is for a flow that goes direct because the relay has nothing left to try, and not because it is
	// overloaded. No metric counts it as a diversion.
	Undiverted Diversion = iota
	RelayFull
	TooManyHeld
)
