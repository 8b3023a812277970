package lab

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/sluice-proxy/sluice/internal/netlab/echo"
)

// Reply is what an echo server says of a flow.
type Reply = echo.Reply

// Conn is one flow to an echo server.
type Conn = echo.Conn

// Server is an echo server, named after its host.
type Server struct {
	*echo.Server
	Host *Host
	Port int
}

// Serve starts an echo server on the host's addresses, for TCP and UDP.
func (h *Host) Serve(t TB, port int) *Server {
	t.Helper()
	server, err := echo.Serve(h.Namespace, h.Name(), h.At(IPv4, port), h.At(IPv6, port))
	Must(t, err)
	t.Cleanup(server.Close)
	return &Server{Server: server, Host: h, Port: port}
}

// Handle accepts TCP on the host's addresses, and calls handle for each
// connection on a goroutine of its own. The connection is closed when handle
// returns or t ends. The result is for a Service to list.
func (h *Host) Handle(t TB, port int, handle func(*net.TCPConn)) Endpoint {
	t.Helper()
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	t.Cleanup(func() { cancel(); running.Wait() })
	for _, family := range Families {
		listener, err := h.ListenTCP(h.At(family, port))
		Must(t, err)
		running.Go(func() { <-ctx.Done(); _ = listener.Close() })
		running.Go(func() {
			for {
				conn, err := listener.AcceptTCP()
				if err != nil {
					return
				}
				running.Go(func() {
					defer conn.Close()
					defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
					handle(conn)
				})
			}
		})
	}
	return h.Endpoint(port)
}

// DialFrom opens a flow from a chosen source. An invalid address or a port of 0
// leaves that part to the kernel. The timeout holds for the flow's later waits too.
func (h *Host) DialFrom(protocol Protocol, from, to netip.AddrPort, timeout time.Duration) (*Conn, error) {
	dialer := &net.Dialer{Timeout: timeout}
	if from.Port() != 0 {
		dialer.Control = sharePort
	}
	switch {
	case from == netip.AddrPort{}:
	case protocol == TCP:
		dialer.LocalAddr = net.TCPAddrFromAddrPort(from)
	default:
		dialer.LocalAddr = net.UDPAddrFromAddrPort(from)
	}
	conn, err := h.DialWith(context.Background(), dialer, strings.ToLower(string(protocol)), to.String())
	if err != nil {
		return nil, err
	}
	return echo.NewConn(conn, timeout), nil
}

// Dial opens a flow, which the caller closes.
func (h *Host) Dial(protocol Protocol, to netip.AddrPort, timeout time.Duration) (*Conn, error) {
	return h.DialFrom(protocol, netip.AddrPort{}, to, timeout)
}

// Open opens a flow that lasts until t ends, and makes one round trip on it.
func (h *Host) Open(t TB, protocol Protocol, to netip.AddrPort) (*Conn, Reply) {
	t.Helper()
	conn, err := h.Dial(protocol, to, Patience)
	Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	reply, err := conn.Ask()
	Must(t, err)
	return conn, reply
}

// Probe makes one round trip on a new flow. It never retries. OutcomeOf sorts its errors.
func (h *Host) Probe(protocol Protocol, to netip.AddrPort, timeout time.Duration) (Reply, error) {
	conn, err := h.Dial(protocol, to, timeout)
	if err != nil {
		return Reply{}, err
	}
	defer conn.Close()
	return conn.Ask()
}

// Ask is a Probe that must succeed.
func (h *Host) Ask(t TB, protocol Protocol, to netip.AddrPort) Reply {
	t.Helper()
	reply, err := h.Probe(protocol, to, Patience)
	if err != nil {
		t.Fatalf("%s from %s to %s: %v", protocol, h.Name(), to, err)
	}
	return reply
}

// Await probes until a server answers: one of those named, if any are.
func (h *Host) Await(t TB, protocol Protocol, to netip.AddrPort, servers ...string) Reply {
	t.Helper()
	var reply Reply
	Eventually(t, fmt.Sprintf("an answer to %s from %s to %s", protocol, h.Name(), to), func() (err error) {
		reply, err = h.Probe(protocol, to, Brief)
		if err == nil && len(servers) > 0 && !slices.Contains(servers, reply.Server) {
			return fmt.Errorf("%s answered, want one of %v", reply.Server, servers)
		}
		return err
	})
	return reply
}

// AwaitOutcome probes until a new flow has the wanted outcome.
func (h *Host) AwaitOutcome(t TB, protocol Protocol, to netip.AddrPort, want Outcome) {
	t.Helper()
	Eventually(t, fmt.Sprintf("%s from %s to %s to be %s", protocol, h.Name(), to, want), func() error {
		_, err := h.Probe(protocol, to, Brief)
		if got := OutcomeOf(err); got != want {
			return fmt.Errorf("it was %s", got)
		}
		return nil
	})
}

// Tally asks on n new flows, and counts the answers by server.
func (h *Host) Tally(t TB, protocol Protocol, to netip.AddrPort, n int) map[string]int {
	t.Helper()
	tally := map[string]int{}
	for range n {
		tally[h.Ask(t, protocol, to).Server]++
	}
	return tally
}

// Outcome is what a client makes of a flow.
type Outcome string

// The outcomes.
const (
	Answered Outcome = "answered"
	Refused  Outcome = "refused" // before any handshake
	Reset    Outcome = "reset"
	Dropped  Outcome = "dropped" // silence until the timeout
)

// OutcomeOf sorts the error of a dial or a round trip. One that fits no outcome
// keeps its text.
func OutcomeOf(err error) Outcome {
	netErr, _ := errors.AsType[net.Error](err)
	switch {
	case err == nil:
		return Answered
	// A UDP sender on the node itself hears of a rule that rejects it as EPERM.
	case errors.Is(err, syscall.ECONNREFUSED), errors.Is(err, syscall.EPERM):
		return Refused
	case errors.Is(err, syscall.ECONNRESET), errors.Is(err, syscall.EPIPE):
		return Reset
	case netErr != nil && netErr.Timeout():
		return Dropped
	}
	return Outcome(err.Error())
}

// Response is an HTTP response with its body read.
type Response struct {
	Status int
	Header http.Header
	Body   string
}

// Get fetches a URL from inside the host.
func (h *Host) Get(url string) (Response, error) {
	request, err := http.NewRequestWithContext(context.Background(), http.MethodGet, url, nil)
	if err != nil {
		return Response{}, err
	}
	return fetch(h.HTTPClient(Patience), request)
}

func fetch(client *http.Client, request *http.Request) (Response, error) {
	response, err := client.Do(request)
	if err != nil {
		return Response{}, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return Response{Status: response.StatusCode, Header: response.Header, Body: string(body)}, err
}

// succeeded passes on a response, with an error unless its status is 2xx.
func succeeded(response Response, err error) (Response, error) {
	if err == nil && response.Status/100 != 2 {
		err = fmt.Errorf("status %d: %s", response.Status, response.Body)
	}
	return response, err
}

// sharePort lets several flows to different destinations have one source port.
func sharePort(_, _ string, raw syscall.RawConn) (err error) {
	closed := raw.Control(func(fd uintptr) {
		err = syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1)
	})
	return errors.Join(closed, err)
}
