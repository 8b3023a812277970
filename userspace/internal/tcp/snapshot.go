package tcp

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/userspace/internal/balance"
	"github.com/sluice-proxy/sluice/userspace/internal/sock"
)

// State is a stopped server, as a successor of any release reads it. Sockets
// appear as places in a sock.Bundle.
type State struct {
	Listeners   map[model.Family]int `json:"listeners"`
	Connections []Connection         `json:"connections"`
	Dials       []Dial               `json:"dials,omitempty"`
}

// Connection is the state of one connection.
type Connection struct {
	Flow     contract.FlowID `json:"flow"`
	Port     model.PortID    `json:"port"`
	Set      model.Set       `json:"set"`
	Frontend netip.AddrPort  `json:"frontend"`
	Source   netip.AddrPort  `json:"source"`
	Client   Peer            `json:"client"`
	Endpoint Peer            `json:"endpoint"`
	Age      time.Duration   `json:"age"`
	Offered  bool            `json:"offered,omitempty"`
	Stays    bool            `json:"stays,omitempty"`
	// Unconfirmed is true while the client's held bytes are a PROXY header that may not be sent yet.
	Unconfirmed bool `json:"unconfirmed,omitempty"`
}

// Dial is the state of a connection that no endpoint has accepted yet.
type Dial struct {
	Flow     contract.FlowID    `json:"flow"`
	Port     model.PortID       `json:"port"`
	Set      model.Set          `json:"set"`
	Client   netip.AddrPort     `json:"client"`
	Frontend netip.AddrPort     `json:"frontend"`
	Endpoint netip.AddrPort     `json:"endpoint"`
	FromNode bool               `json:"fromNode,omitempty"`
	Rescued  bool               `json:"rescued,omitempty"`
	SYN      []byte             `json:"syn"`
	Attempt  uint8              `json:"attempt,omitempty"`
	Tried    []netip.AddrPort   `json:"tried,omitempty"`
	Last     bool               `json:"last,omitempty"`
	Age      time.Duration      `json:"age,omitempty"`
	Proxy    model.ProxyVersion `json:"proxy,omitempty"`
	// Parked is true while the connection waits for an endpoint, and Waited if it has done so.
	Parked bool `json:"parked,omitempty"`
	Waited bool `json:"waited,omitempty"`
	// Socket and Admitted are for a localhost NodePort.
	Socket   int  `json:"socket,omitempty"`
	Admitted bool `json:"admitted,omitempty"`
}

// Peer is the state of one socket and of the stream that is read from it.
type Peer struct {
	Addr   netip.AddrPort `json:"addr"`
	Socket int            `json:"socket"`
	Bytes  uint64         `json:"bytes,omitempty"`
	// Held was read and not yet written.
	Held []byte `json:"held,omitempty"`
	// Passed says that the stream's FIN has gone to the other peer.
	Passed bool `json:"passed,omitempty"`
	// Fault is an errno that the kernel will not report a second time.
	Fault unix.Errno `json:"fault,omitempty"`
}

// Export describes the server, which can carry on afterwards.
func (s *Server) Export(bundle *sock.Bundle) (State, error) {
	state := State{Listeners: map[model.Family]int{}}
	for family, listener := range s.listeners {
		state.Listeners[family] = bundle.Add(listener)
	}
	for _, w := range s.workers {
		w.loop.RunPosted()
		// Lift every drain, which isTaken does. The loops are stopped, so nothing else would reopen a sender's window.
		w.each(func(c *conn) {
			if c.offer.draining() && c.isTaken() {
				c.completeHandoff()
			}
		})
		for _, c := range w.conns {
			if err := errors.Join(c.client.unpipe(), c.endpoint.unpipe()); err != nil {
				return State{}, fmt.Errorf("export the connection from %s: %w", c.flow.Client, err)
			}
			state.Connections = append(state.Connections, c.export(bundle))
		}
	}
	for _, d := range s.dialer.dials {
		state.Dials = append(state.Dials, d.export(bundle))
	}
	return state, nil
}

func (d *dial) export(bundle *sock.Bundle) Dial {
	saved := Dial{
		Flow: d.flow.ID, Port: d.flow.Port, Set: d.flow.Set, Client: d.flow.Client, Frontend: d.flow.Frontend,
		Endpoint: d.flow.Endpoint, FromNode: d.flow.FromNode, SYN: d.syn.Bytes[:d.syn.Size],
		Rescued: d.flow.Rescued, Attempt: d.flow.Attempt, Tried: d.tried, Last: d.last, Admitted: d.admitted,
		Age: time.Since(d.opened), Proxy: d.flow.Proxy, Parked: d.parked, Waited: d.waited,
	}
	if d.flow.IsLocalhost() && !d.parked {
		saved.Socket = bundle.Add(d.socket)
	}
	return saved
}

func (s *side) unpipe() error {
	if s.pipe == nil {
		return nil
	}
	data, err := s.pipe.read()
	if err == nil {
		s.dropPipe()
		s.hold(data)
	}
	return err
}

func (c *conn) export(bundle *sock.Bundle) Connection {
	return Connection{
		Flow: c.flow.ID, Port: c.flow.Port, Set: c.flow.Set, Frontend: c.flow.Frontend, Source: c.flow.ToEndpoint.From,
		Client: c.client.export(c.flow.Client, bundle), Endpoint: c.endpoint.export(c.flow.Endpoint, bundle),
		Age: time.Since(c.started), Offered: c.offer.open, Stays: c.offer.refused, Unconfirmed: c.unconfirmed,
	}
}

func (s *side) export(addr netip.AddrPort, bundle *sock.Bundle) Peer {
	return Peer{Addr: addr, Socket: bundle.Add(s.fd), Bytes: s.bytes, Held: s.held, Passed: s.passed, Fault: s.fault}
}

// Import adopts a predecessor's sockets, and changes nothing about them until the
// loops start. After an error, Close lets go of those it had adopted.
func (s *Server) Import(state State, bundle *sock.Bundle) error {
	for family, place := range state.Listeners {
		listener, err := bundle.Take(place)
		if err != nil {
			return fmt.Errorf("import the %s listener: %w", family, err)
		}
		s.listeners[family] = listener
	}
	for i := range state.Connections {
		saved := &state.Connections[i]
		if err := s.workers[i%len(s.workers)].restore(saved, bundle); err != nil {
			return fmt.Errorf("import the connection from %s: %w", saved.Client.Addr, err)
		}
	}
	for i := range state.Dials {
		if err := s.dialer.restore(&state.Dials[i], bundle); err != nil {
			return fmt.Errorf("import the handshake of %s: %w", state.Dials[i].Client, err)
		}
	}
	return nil
}

// OfFormat1 converts the state of a daemon of the first release (format 1). It keeps only the connections, whose
// sockets are in the node's namespace, and marks their flow IDs as belonging to that release's flow table.
func (s State) OfFormat1() State {
	for i := range s.Connections {
		s.Connections[i].Flow = s.Connections[i].Flow.InFormat1()
	}
	return State{Connections: s.Connections}
}

func (r *dialer) restore(saved *Dial, bundle *sock.Bundle) (err error) {
	var syn contract.Header
	if saved.Set > model.LocalSet || len(saved.SYN) > len(syn.Bytes) || r.dials[saved.Flow] != nil {
		return errors.New("its state is not valid")
	}
	syn.Size = uint8(copy(syn.Bytes[:], saved.SYN))
	d := r.add(&contract.Flow{
		ID: saved.Flow, Port: saved.Port, Set: saved.Set, Client: saved.Client, Frontend: saved.Frontend,
		Endpoint: saved.Endpoint, FromNode: saved.FromNode, Rescued: saved.Rescued, Attempt: saved.Attempt,
		Held: saved.Parked, Proxy: saved.Proxy,
	}, &syn, saved.Age)
	d.opened = time.Now().Add(-saved.Age) // The loop's own clock has not started.
	d.tried, d.last, d.admitted, d.waited = saved.Tried, saved.Last, saved.Admitted, saved.Waited
	if d.flow.IsLocalhost() {
		r.quota.take(d.flow.Client.Addr())
	}
	if d.flow.IsLocalhost() && !saved.Parked {
		if d.socket, err = bundle.Take(saved.Socket); err != nil {
			return err
		}
	}
	r.loop.Post(func() { d.revive(saved.Parked) })
	return nil
}

// revive resumes an imported dial once the loop runs, and restarts its timeout.
func (d *dial) revive(parked bool) {
	r := d.dialer
	// A handshake event may have ended the dial between the import and this call.
	if r.dials[d.flow.ID] != d {
		return
	}
	d.port, d.dialed = r.registry.Port(d.flow.Port), r.loop.Now()
	d.enterRoom()
	if parked {
		d.next(errHeld)
		return
	}
	r.loop.After(&d.timer, d.timeout(balance.Choice{Last: d.last || d.admitted}))
	if d.flow.IsLocalhost() && !d.admitted && d.watchSocket() != nil {
		d.refuseClient(contract.FailedOverload)
	}
}

func (w *worker) restore(saved *Connection, bundle *sock.Bundle) error {
	if saved.Set > model.LocalSet {
		return fmt.Errorf("unknown endpoint set %d", saved.Set)
	}
	w.quota.take(saved.Client.Addr.Addr())
	c := w.newConn(contract.Flow{
		ID: saved.Flow, Port: saved.Port, Set: saved.Set,
		Client: saved.Client.Addr, Frontend: saved.Frontend, Endpoint: saved.Endpoint.Addr,
		ToEndpoint: contract.Route{From: saved.Source},
	}, time.Now().Add(-saved.Age))
	w.add(c)
	if err := errors.Join(c.client.restore(&saved.Client, bundle),
		c.endpoint.restore(&saved.Endpoint, bundle)); err != nil {
		return err
	}
	c.offer = offer{open: saved.Offered, refused: saved.Stays, rest: firstRest}
	c.unconfirmed = saved.Unconfirmed
	w.loop.Post(c.revive)
	return nil
}

func (s *side) restore(saved *Peer, bundle *sock.Bundle) (err error) {
	s.bytes, s.passed, s.spent, s.fault = saved.Bytes, saved.Passed, saved.Passed, saved.Fault
	if len(saved.Held) > 0 {
		s.hold(saved.Held)
	}
	s.fd, err = bundle.Take(saved.Socket)
	return err
}

// revive sets an imported connection going. Epoll reports each socket's present
// state when the watch begins, so no edge is lost.
func (c *conn) revive() {
	w := c.worker
	c.port = w.registry.Port(c.flow.Port)
	// The first release (format 1) delayed a socket's first ACKs, so a socket imported from it may still owe one.
	c.client.fd.FlushAck()
	c.endpoint.fd.FlushAck()
	c.setDrain(contract.Drain{}, w.loop.Now())
	w.loop.After(&c.timer, 0)
	if err := errors.Join(c.client.watch(), c.endpoint.watch()); err != nil {
		c.fail(contract.FailedOverload, err)
		return
	}
	c.suspectIfDeparted()
}
