// Package echo is a server that says who it is and whom it sees, and its client.
//
// Over TCP the server speaks first, with one line: "NAME SOURCE LOCAL". Then it
// sends back all that it reads, and closes after the client has. Over UDP it
// sends each datagram back as it came, but puts that line before one that starts
// with a question mark.
package echo

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/sluice-proxy/sluice/internal/netlab"
)

const (
	question    = '?'
	maxDatagram = 1 << 16
	// receiveBuffer lets a burst wait for a server that shares a busy CPU. The
	// kernel may grant less.
	receiveBuffer = 4 << 20
)

// Server answers TCP and UDP on some addresses.
type Server struct {
	name                   string
	connections, datagrams atomic.Int64
	running                sync.WaitGroup

	mu        sync.Mutex
	listeners []io.Closer
	conns     map[*net.TCPConn]struct{} // nil once closed
}

// Serve starts a server inside ns. The name must hold no space.
func Serve(ns *netlab.Namespace, name string, addresses ...netip.AddrPort) (*Server, error) {
	s := &Server{name: name, conns: map[*net.TCPConn]struct{}{}}
	for _, at := range addresses {
		if err := s.listen(ns, at); err != nil {
			s.Close()
			return nil, fmt.Errorf("start echo server %s: %w", name, err)
		}
	}
	return s, nil
}

func (s *Server) listen(ns *netlab.Namespace, at netip.AddrPort) error {
	listener, err := ns.ListenTCP(at)
	if err != nil {
		return err
	}
	s.listeners = append(s.listeners, listener)
	s.running.Go(func() { s.accept(listener) })

	socket, err := ns.ListenUDP(at)
	if err != nil {
		return err
	}
	s.listeners = append(s.listeners, socket)
	s.running.Go(func() { s.answer(socket) })
	return socket.SetReadBuffer(receiveBuffer)
}

// Connections counts the TCP connections accepted so far.
func (s *Server) Connections() int { return int(s.connections.Load()) }

// Datagrams counts the datagrams received so far.
func (s *Server) Datagrams() int { return int(s.datagrams.Load()) }

// Open counts the TCP connections that are open now.
func (s *Server) Open() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.conns)
}

// StopListening refuses new connections and all datagrams, and lets established
// connections carry on.
func (s *Server) StopListening() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, listener := range s.listeners {
		_ = listener.Close()
	}
	s.listeners = nil
}

// Close stops listening and resets every connection.
func (s *Server) Close() {
	s.StopListening()
	s.mu.Lock()
	conns := s.conns
	s.conns = nil
	s.mu.Unlock()
	for conn := range conns {
		_ = conn.SetLinger(0)
		_ = conn.Close()
	}
	s.running.Wait()
}

func (s *Server) accept(listener *net.TCPListener) {
	for {
		conn, err := listener.AcceptTCP()
		if err != nil {
			// Close the listener so that clients are refused, and do not hang in its backlog.
			_ = listener.Close()
			return
		}
		s.connections.Add(1)
		s.running.Go(func() { s.converse(conn) })
	}
}

func (s *Server) converse(conn *net.TCPConn) {
	defer conn.Close()
	if !s.track(conn) {
		return
	}
	defer s.forget(conn)
	if _, err := conn.Write(s.greeting(conn.RemoteAddr(), conn.LocalAddr())); err != nil {
		return
	}
	// Not io.Copy: its splice would hold a pipe for each idle connection.
	buffer := make([]byte, 512)
	for {
		n, err := conn.Read(buffer)
		if err != nil {
			return
		}
		if _, err := conn.Write(buffer[:n]); err != nil {
			return
		}
		if n == len(buffer) && n < maxDatagram {
			buffer = make([]byte, maxDatagram)
		}
	}
}

func (s *Server) track(conn *net.TCPConn) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.conns != nil {
		s.conns[conn] = struct{}{}
	}
	return s.conns != nil
}

func (s *Server) forget(conn *net.TCPConn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.conns, conn)
}

func (s *Server) answer(socket *net.UDPConn) {
	buffer := make([]byte, maxDatagram)
	for {
		n, from, err := socket.ReadFromUDP(buffer)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			continue
		}
		s.datagrams.Add(1)
		reply := buffer[:n]
		if n > 0 && reply[0] == question {
			reply = append(s.greeting(from, socket.LocalAddr()), reply...)
		}
		_, _ = socket.WriteToUDP(reply, from)
	}
}

func (s *Server) greeting(source, local net.Addr) []byte {
	return fmt.Appendf(nil, "%s %s %s\n", s.name, source, local)
}
