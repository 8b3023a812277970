package tcp

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/userspace/internal/poll"
	"github.com/sluice-proxy/sluice/userspace/internal/sock"
)

// The kernel routes no loopback address off the node, so the SYN for a localhost NodePort
// cannot be sent on. The relay makes a connection of its own from the node instead. Only
// when an endpoint has accepted that does it let the client's SYN reach its listener.

// acceptPause is how long the listeners go unwatched after accept has failed, so that the loop does not spin.
const acceptPause = 10 * time.Millisecond

// Listen serves the family's localhost NodePorts, on an imported listener if there is one.
func (s *Server) Listen(family model.Family) (sock.FD, error) {
	listener, imported := s.listeners[family]
	if !imported {
		var err error
		if listener, err = openListener(family); err != nil {
			return sock.None, fmt.Errorf("open the relay's %s listener: %w", family, err)
		}
		s.listeners[family] = listener
	}
	return listener, s.dialer.watchListener(listener)
}

// openListener takes any free port, since eBPF delivers to the socket whatever its address.
func openListener(family model.Family) (sock.FD, error) {
	const backlog = 65535 // net.core.somaxconn has the last word
	fd, err := openStream(sock.Open, family)
	if err != nil {
		return sock.None, err
	}
	if err = fd.BindAnyPort(family); err == nil {
		// Accepted sockets inherit this, and so do not keep a host process from binding their NodePort.
		err = fd.Set(reuseAddress)
	}
	if err == nil {
		err = unix.Listen(int(fd), backlog)
	}
	if err != nil {
		fd.Close()
		return sock.None, err
	}
	return fd, nil
}

func (d *dial) beginOnNode() {
	r := d.dialer
	r.meter.Flow(d.flow.Frontend)
	fits := r.quota.hasRoom()
	withinShare := r.quota.take(d.flow.Client.Addr())
	switch {
	case !fits:
		d.refuseClient(contract.FailedOverload)
	case !withinShare:
		d.refuseClient(contract.FailedClientShare)
	default:
		d.nextOnNode(nil)
	}
}

func (d *dial) nextOnNode(cause error) {
	r := d.dialer
	d.closeSocket()
	// Before a retry, check that the client still waits. Otherwise an endpoint would get a connection with no client.
	if cause != nil && !r.config.Kernel.ClientWaits(d.flow.ID) {
		d.end()
		return
	}
	choice, found := d.choose()
	if !found && errors.Is(cause, unix.ETIMEDOUT) {
		// A timeout must not reach the client as a refusal, so try all the endpoints again for as long as the client
		// waits.
		d.tried = nil
		choice, found = d.choose()
	}
	switch {
	case !found && d.park():
		return
	case !found && (cause == nil || errors.Is(cause, errHeld)):
		d.refuseClient(contract.FailedNoEndpoint)
		return
	case !found:
		d.refuseClient(contract.FailedDial)
		return
	}
	d.flow.Endpoint, d.dialed = choice.Endpoint, r.loop.Now()
	r.loop.After(&d.timer, d.timeout(choice))
	switch err := d.connect(); {
	case isShortage(err):
		r.quota.shortage(r.loop.Now())
		d.refuseClient(contract.FailedOverload)
	case errors.Is(err, unix.EADDRNOTAVAIL):
		// The endpoint is not to blame, and another may have ports to spare.
		r.meter.Failure(netip.AddrPort{}, contract.FailedNoPort)
		d.tried = append(d.tried, choice.Endpoint)
		d.nextOnNode(err)
	case err != nil:
		d.fail(err)
	}
}

func (d *dial) connect() (err error) {
	if d.socket, err = openStream(sock.Open, model.FamilyOf(d.flow.Endpoint.Addr())); err != nil {
		return err
	}
	if err := d.socket.Connect(d.flow.Endpoint); err != nil {
		return fmt.Errorf("connect: %w", err)
	}
	return d.watchSocket()
}

func (d *dial) watchSocket() error {
	return d.dialer.loop.Watch(d.socket, unix.EPOLLOUT|unix.EPOLLET, d)
}

// Ready handles the end of the socket's handshake.
func (d *dial) Ready(uint32) {
	r := d.dialer
	// An endpoint that accepted and then reset the connection counts as connected: it may have sent data, so no other
	// may take its place. Its error stays in the socket, and reaches the client once copying starts.
	if !d.socket.WasConnected() {
		d.fail(d.socket.TakeError())
		return
	}
	r.loop.Unwatch(d.socket)
	d.noteAnswer()
	d.port.Answered(d.flow.Endpoint, d.flow.Client.Addr(), r.loop.Now())
	source, err := d.socket.Local()
	if err == nil {
		d.flow.ToEndpoint.From = source
		err = r.config.Kernel.Admit(d.flow.ID, &d.syn, source, d.flow.Endpoint)
	}
	if err != nil {
		d.end()
		return
	}
	d.admitted = true
	r.loop.After(&d.timer, r.longestTimeout)
}

func (d *dial) closeSocket() {
	d.dialer.loop.Forget(d.socket)
	d.socket.Close()
	d.socket = sock.None
}

func (d *dial) refuseClient(why contract.Failure) {
	_ = d.dialer.config.Kernel.Refuse(d.flow.ID, &d.syn) // or else the client's next SYN is refused
	d.giveUp(why)
}

func (r *dialer) watchListener(listener sock.FD) error {
	return r.loop.Watch(listener, unix.EPOLLIN, poll.HandlerFunc(func(uint32) {
		// An accept that finds nothing is as costly as one that succeeds. So a quiet
		// loop takes one and lets epoll tell of the next, and a busy one takes more.
		for range 1 + r.loop.Load()/4 {
			if !r.accept(listener) {
				return
			}
		}
	}))
}

// accept takes one connection, and reports whether there may be another.
func (r *dialer) accept(listener sock.FD) bool {
	fd, client, err := listener.Accept()
	switch {
	case err == nil:
		r.join(fd, client)
		return true
	case errors.Is(err, unix.EAGAIN), errors.Is(err, unix.ECONNABORTED):
	default:
		r.config.Log.Warn("cannot accept a connection", "error", err)
		r.quota.shortage(r.loop.Now())
		r.pauseAccepting()
	}
	return false
}

func (r *dialer) pauseAccepting() {
	for _, listener := range r.listeners {
		r.loop.Unwatch(listener)
	}
	r.loop.After(&r.acceptTimer, acceptPause)
}

func (r *dialer) resumeAccepting() {
	for _, listener := range r.listeners {
		if r.watchListener(listener) != nil {
			r.pauseAccepting()
			return
		}
	}
}

// join pairs an accepted client socket with the endpoint connection that its dial has opened.
func (r *dialer) join(fd sock.FD, client netip.AddrPort) {
	frontend, _ := fd.Local()
	flow, _ := r.config.Kernel.Find(model.TCP, client, frontend)
	d := r.dials[flow.ID]
	if d == nil || !d.admitted {
		r.meter.Failure(frontend, contract.FailedNoFlow)
		fd.Close()
		return
	}
	owner := r.leastLoaded()
	c := owner.newConn(d.flow, r.loop.Now())
	c.client.fd, c.endpoint.fd, d.socket = fd, d.socket, sock.None
	c.client.hold(proxyHeader(&d.flow))
	r.quota.take(client.Addr())
	d.end()
	if owner == r.worker {
		c.join()
	} else {
		owner.loop.Post(c.join)
	}
}

func (c *conn) join() {
	c.worker.add(c)
	if !c.readsDNS() {
		if err := errors.Join(c.client.watch(), c.endpoint.watch()); err != nil {
			c.fail(contract.FailedOverload, err)
			return
		}
	}
	c.begin()
}
