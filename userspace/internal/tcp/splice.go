package tcp

import (
	"errors"
	"log/slog"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/frame"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/userspace/internal/sock"
)

// splice inserts the relay between the peers, while eBPF holds the endpoint's SYN-ACK back from the client. If it
// cannot, the kernel carries the connection, and the peers notice nothing.
func (r *dialer) splice(event *contract.Handshake) {
	client, fits := event.Flow.Client.Addr(), r.quota.hasRoom()
	if withinShare := r.quota.take(client); !fits || !withinShare {
		r.quota.give(client)
		_ = r.config.Kernel.SendDirect(event.Flow.ID, &event.Header, contract.RelayFull) // or the flow has gone
		return
	}
	owner := r.leastLoaded()
	c := owner.newConn(event.Flow, r.loop.Now())
	if owner == r.worker {
		c.splice(event)
		return
	}
	// The dialer reads the next event into the same memory.
	copied := *event
	owner.loop.Post(func() { c.splice(&copied) })
}

func (c *conn) splice(event *contract.Handshake) {
	w := c.worker
	w.add(c)
	err := c.establish(event)
	if err == nil && !c.readsDNS() {
		err = errors.Join(c.client.watch(), c.endpoint.watch())
	}
	if err == nil {
		err = w.config.Kernel.Splice(c.flow.ID, &event.Header)
	}
	if err == nil {
		c.begin()
		return
	}
	// Until Kernel.Splice succeeds, eBPF drops all that the sockets send, so closing them resets neither peer.
	c.release()
	if isShortage(err) {
		w.quota.shortage(w.loop.Now())
	}
	if w.logs() {
		c.log("the kernel carries the connection", slog.String("error", err.Error()))
	}
	_ = w.config.Kernel.SendDirect(c.flow.ID, &event.Header, contract.RelayFull) // or the flow has gone
}

// establish makes a socket for each peer, which takes the other peer's place.
func (c *conn) establish(event *contract.Handshake) error {
	toClient, toEndpoint := &c.flow.ToClient, &c.flow.ToEndpoint
	family := model.FamilyOf(toClient.To.Addr())
	err := c.worker.namespace.Within(func() (err error) {
		if c.client.fd, err = openStream(sock.OpenTransparent, family); err == nil {
			c.endpoint.fd, err = openStream(sock.OpenTransparent, family)
		}
		return err
	})
	if err != nil {
		return err
	}
	// The relay's own link does not limit the segment size, so limit it here to what both peers and their links accept.
	mss := min(int(event.Client.MSS), int(event.Endpoint.MSS), largestSegment(toClient), largestSegment(toEndpoint))
	if err := c.client.fd.Establish(toClient, &event.Endpoint, &event.Client, mss); err != nil {
		return err
	}
	// eBPF has lowered the sequence number of the SYN that the endpoint got by the PROXY header's length. The socket
	// that faces the endpoint starts from that number, so the header fits in front of the client's first byte.
	header, client := proxyHeader(&c.flow), event.Client
	client.ISN -= uint32(len(header))
	c.client.hold(header)
	c.unconfirmed = header != nil
	return c.endpoint.fd.Establish(toEndpoint, &client, &event.Endpoint, mss)
}

func largestSegment(route *contract.Route) int {
	return int(route.MTU) - frame.IPSize(route.To.Addr()) - frame.TCPSize
}

// openStream makes a socket that resets its connection when the daemon is killed. A FIN would tell the peer that the
// stream is complete, although bytes in the relay were lost.
func openStream(open func(model.Family, int, int) (sock.FD, error), family model.Family) (sock.FD, error) {
	fd, err := open(family, unix.SOCK_STREAM, unix.IPPROTO_TCP)
	if err != nil {
		return sock.None, err
	}
	if err = fd.Set(urgentInline); err == nil {
		err = fd.ResetOnClose(true)
	}
	if err != nil {
		fd.Close()
		return sock.None, err
	}
	return fd, nil
}

// isShortage reports whether the node itself has run out of something. ENOSPC is
// the limit on epoll watches.
func isShortage(err error) bool {
	errno, _ := errors.AsType[unix.Errno](err)
	return errno == unix.EMFILE || errno == unix.ENFILE || errno == unix.ENOMEM || errno == unix.ENOBUFS ||
		errno == unix.ENOSPC
}

func (c *conn) readsDNS() bool {
	return c.worker.config.DNS.On() && c.port.Spec().DNS && c.flow.Proxy == 0
}

// begin starts relaying, once the connection has both its sockets.
func (c *conn) begin() {
	w := c.worker
	if w.logs() {
		c.log("connection relayed", slog.String("source", c.flow.ToEndpoint.From.String()))
	}
	// Only a DNS connection is not watched by the loop. The resolver serves it on goroutines of its own.
	if !c.client.watched {
		c.becomeDNSStream()
		return
	}
	if c.unconfirmed {
		w.loop.After(&c.timer, 0)
	} else {
		w.loop.After(&c.timer, w.config.HandoffDelay)
	}
	c.suspectIfDeparted()
}
