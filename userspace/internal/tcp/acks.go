package tcp

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/userspace/internal/sock"
)

// A short connection's cost is its packets. So its first acknowledgements wait
// for data to travel with: the dial's last one for the request, and the
// request's for the answer.

// ackPatience bounds that wait, since a peer may need the acknowledgement to go
// on. TCP itself would wait for 40 ms or more.
const ackPatience = 2 * time.Millisecond

var (
	deferDialAck = sock.Option{Level: unix.SOL_TCP, Name: unix.TCP_DEFER_ACCEPT, Value: 1}
	// Accepted sockets inherit this from the listener.
	deferRequestAck = sock.Option{Level: unix.SOL_TCP, Name: unix.TCP_QUICKACK, Value: 0}
)

// deferAcks begins the wait. An endpoint that may speak first is not kept waiting.
func (c *conn) deferAcks() {
	if !c.port.ClientsSpeakFirst() {
		c.finishHandshake()
	}
	c.owesAcks = true
	c.worker.loop.After(&c.timer, min(ackPatience, c.worker.config.HandoffDelay))
}

func (c *conn) flushAcks() {
	c.owesAcks = false
	c.client.fd.FlushAck()
	c.finishHandshake()
}

func (c *conn) finishHandshake() {
	if c.client.bytes == 0 {
		c.endpoint.fd.FlushAck()
	}
}
