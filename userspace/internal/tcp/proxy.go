package tcp

import (
	"errors"
	"net"
	"time"

	"github.com/pires/go-proxyproto"

	"github.com/sluice-proxy/sluice/internal/contract"
)

// A PROXY header tells the endpoint who the client is. It must not vouch for a forged address, so
// it is sent only once the client has shown that it got the SYN-ACK. The client's first bytes show
// that. A client that waits for the server to speak sends a bare ACK, which only eBPF notices.

const (
	slowestConfirmPoll = 50 * time.Millisecond
	// confirmTimeout allows for a SYN-ACK that is lost three times.
	confirmTimeout = 10 * time.Second
)

var errUnconfirmed = errors.New("the client did not complete its handshake")

// proxyHeader returns nil for a flow that needs none.
func proxyHeader(flow *contract.Flow) []byte {
	if flow.Proxy == 0 {
		return nil
	}
	client, frontend := net.TCPAddrFromAddrPort(flow.Client), net.TCPAddrFromAddrPort(flow.Frontend)
	// Two TCP addresses of one family always have a header.
	header, _ := proxyproto.HeaderProxyFromAddrs(byte(flow.Proxy), client, frontend).Format()
	return header
}

// isConfirmed reports whether bytes may move, which they may not while a PROXY header waits for the client's handshake.
// If the wait ends in a failure, it discards the header and returns true so that the connection can end.
func (c *conn) isConfirmed() bool {
	switch {
	case !c.unconfirmed:
	// A client may write and then reset. Its bytes are still passed on, and must never come in the header's place.
	case c.client.fault != 0 && c.client.fd.Unread() > 0:
		c.confirm()
	case c.client.fault != 0 || c.endpoint.fault != 0:
		c.client.hold(nil)
		c.unconfirmed = false
	case c.client.readable:
		c.confirm()
	}
	return !c.unconfirmed
}

func (c *conn) confirm() {
	c.unconfirmed = false
	c.worker.loop.After(&c.timer, c.worker.config.HandoffDelay)
}

// pollConfirmation asks eBPF whether the client has acknowledged the SYN-ACK. If not, it asks again after half of the
// connection's age, so the polls back off.
func (c *conn) pollConfirmation() {
	w := c.worker
	confirmed, err := w.config.Kernel.ClientConfirmed(c.flow.ID)
	switch age := w.loop.Now().Sub(c.started); {
	case confirmed:
		c.confirm()
		c.advance()
	case err != nil || age > confirmTimeout:
		c.fail(contract.FailedNoFlow, errUnconfirmed)
	default:
		w.loop.After(&c.timer, min(max(age/2, time.Millisecond), slowestConfirmPoll))
	}
}
