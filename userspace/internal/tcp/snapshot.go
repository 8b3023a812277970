package tcp

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/userspace/internal/sock"
)

// State is a stopped server, as a successor of any release reads it. Sockets
// appear as places in a sock.Bundle.
type State struct {
	Listeners   map[model.Family]int `json:"listeners"`
	Connections []Connection         `json:"connections"`
}

// Connection is the state of one connection.
type Connection struct {
	Flow     contract.FlowID  `json:"flow"`
	Port     model.PortID     `json:"port"`
	Set      model.Set        `json:"set"`
	Frontend netip.AddrPort   `json:"frontend"`
	Source   netip.AddrPort   `json:"source"`
	Client   Peer             `json:"client"`
	Endpoint Peer             `json:"endpoint"`
	Age      time.Duration    `json:"age"`
	Dialing  bool             `json:"dialing,omitempty"`
	Tried    []netip.AddrPort `json:"tried,omitempty"`
	Offered  bool             `json:"offered,omitempty"`
	Stays    bool             `json:"stays,omitempty"`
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
		// No sender may stay held back while there is no one to let it go.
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
	return state, nil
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
		Flow: c.flow.ID, Port: c.flow.Port, Set: c.flow.Set, Frontend: c.flow.Frontend, Source: c.flow.Source,
		Client: c.client.export(c.flow.Client, bundle), Endpoint: c.endpoint.export(c.flow.Endpoint, bundle),
		Age: time.Since(c.started), Dialing: c.phase == dialing, Tried: c.tried,
		Offered: c.offer.open, Stays: c.offer.refused,
	}
}

func (s *side) export(addr netip.AddrPort, bundle *sock.Bundle) Peer {
	return Peer{Addr: addr, Socket: bundle.Add(s.fd), Bytes: s.bytes, Held: s.held, Passed: s.passed, Fault: s.fault}
}

// Import adopts a predecessor's sockets, and changes nothing about them until the
// loops start. After an error, Close lets go of those it had adopted.
func (s *Server) Import(state State, bundle *sock.Bundle) error {
	for family, place := range state.Listeners {
		listener, err := bundle.TakeBoundTo(place, s.config.Port)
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
	return nil
}

func (w *worker) restore(saved *Connection, bundle *sock.Bundle) error {
	if saved.Set > model.LocalSet {
		return fmt.Errorf("unknown endpoint set %d", saved.Set)
	}
	w.quota.take(saved.Client.Addr.Addr())
	c := w.newConn(sock.None, contract.Flow{
		ID: saved.Flow, Port: saved.Port, Set: saved.Set,
		Client: saved.Client.Addr, Frontend: saved.Frontend, Source: saved.Source, Endpoint: saved.Endpoint.Addr,
	}, time.Now().Add(-saved.Age))
	w.add(c)
	if err := errors.Join(c.client.restore(&saved.Client, bundle), c.endpoint.restore(&saved.Endpoint, bundle)); err != nil {
		return err
	}
	c.tried = saved.Tried
	c.offer = offer{open: saved.Offered, refused: saved.Stays, rest: firstRest}
	if !saved.Dialing {
		c.phase = copying
	}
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
	mark := sock.MarkOption(w.config.Mark)
	c.port = w.registry.Port(c.flow.Port)
	c.client.fd.Tune(mark)
	c.endpoint.fd.Tune(mark, noDelay)
	err := c.endpoint.watch()
	if c.phase == dialing {
		w.loop.After(&c.timer, w.dialTimeout(len(c.tried), len(c.port.Spec().Endpoints) <= len(c.tried)+1))
	} else {
		err = errors.Join(err, c.client.watch())
		c.flushAcks()
		c.setDrain(contract.Drain{}, w.loop.Now())
		w.loop.After(&c.timer, 0)
	}
	if err != nil {
		c.fail(contract.FailedOverload, err)
		return
	}
	c.suspectIfDeparted()
}
