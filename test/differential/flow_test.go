package differential

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/test/lab"
)

// An answered flow lasts many times the 20 ms after which sluice hands it off, so its first round trip is relayed
// and its last is not.
const (
	roundTrips = 5
	pause      = 60 * time.Millisecond
)

// serveReports answers each request on a port with the source that it sees and the MSS that it was told.
func serveReports(t *testing.T, host *lab.Host, port int) lab.Endpoint {
	for _, family := range lab.Families {
		socket, err := host.ListenUDP(host.At(family, port))
		lab.Must(t, err)
		t.Cleanup(func() { _ = socket.Close() })
		go reportDatagrams(socket)
	}
	return host.Handle(t, port, reportStream)
}

func reportDatagrams(socket *net.UDPConn) {
	request := make([]byte, 1)
	for {
		_, source, err := socket.ReadFromUDPAddrPort(request)
		if err != nil {
			return
		}
		_, _ = socket.WriteToUDPAddrPort(fmt.Appendln(nil, source, 0), source)
	}
}

func reportStream(conn *net.TCPConn) {
	// The firewall may drop the client's reset. Without a deadline the connection would then stay for good.
	_ = conn.SetDeadline(time.Now().Add(lab.Patience))
	_ = conn.SetLinger(0)
	mss, err := toldMSS(conn)
	request := make([]byte, 1)
	for err == nil {
		_, err = conn.Read(request)
		if err == nil {
			_, err = fmt.Fprintln(conn, conn.RemoteAddr(), mss)
		}
	}
}

// toldMSS returns the MSS option of the peer's SYN. TCP_MAXSEG gives that only in repair mode; otherwise it gives
// the size in use, which also depends on the route and the window.
func toldMSS(conn syscall.Conn) (mss int, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return 0, err
	}
	closed := raw.Control(func(fd uintptr) {
		err = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_REPAIR, unix.TCP_REPAIR_ON)
		if err != nil {
			return
		}
		mss, err = unix.GetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_MAXSEG)
		err = cmp.Or(err, unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_REPAIR, unix.TCP_REPAIR_OFF_NO_WP))
	})
	return mss, cmp.Or(closed, err)
}

// flow is a client's socket, and what the client has learnt through it.
type flow struct {
	tuple
	socket *os.File

	outcome lab.Outcome
	// connected is set once a TCP handshake has completed.
	connected bool
	answers   int
	// seenAs holds each different source that the endpoint has reported.
	seenAs                 []netip.AddrPort
	clientMSS, endpointMSS int
}

// newFlow makes a bound socket, and sends nothing yet.
func newFlow(client *lab.Host, t tuple) (*flow, error) {
	domain, kind := unix.AF_INET6, unix.SOCK_DGRAM
	if t.source.Addr().Is4() {
		domain = unix.AF_INET
	}
	if t.protocol == unix.IPPROTO_TCP {
		kind = unix.SOCK_STREAM
	}
	var fd int
	err := client.Do(func() (err error) {
		fd, err = unix.Socket(domain, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("make a socket on %s: %w", client.Name(), err)
	}
	// Closing resets the connection, so that it leaves nothing to retransmit under the next rule set.
	err = cmp.Or(unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}),
		unix.Bind(fd, sockaddr(t.source)))
	if err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("bind %s on %s: %w", t.source, client.Name(), err)
	}
	return &flow{tuple: t, socket: os.NewFile(uintptr(fd), "socket")}, nil
}

func sockaddr(at netip.AddrPort) unix.Sockaddr {
	if at.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: at.Addr().As4(), Port: int(at.Port())}
	}
	return &unix.SockaddrInet6{Addr: at.Addr().As16(), Port: int(at.Port())}
}

// run makes the round trips, and stops at the first failure. The timeout is for each wait.
func (f *flow) run(timeout time.Duration) {
	err := f.connect(timeout)
	if err != nil {
		// Whether the SYN is sent again must not depend on how long the other flows take.
		_ = f.socket.Close()
	} else if f.protocol == unix.IPPROTO_TCP {
		f.connected = true
		f.clientMSS, err = toldMSS(f.socket)
	}
	for err == nil && f.answers < roundTrips {
		if f.answers > 0 {
			time.Sleep(pause)
		}
		err = f.ask(timeout)
	}
	f.outcome = lab.OutcomeOf(err)
}

// connect does without net.Dialer in order to see soft errors. In a lab, an ICMP refusal arrives while connect(2)
// still holds the socket's lock. TCP then only notes it in SO_ERROR, and would fail a second later, on its next SYN.
func (f *flow) connect(timeout time.Duration) error {
	raw, err := f.socket.SyscallConn()
	if err != nil {
		return err
	}
	var result error
	settled := func(fd uintptr) bool {
		result = unix.Connect(int(fd), sockaddr(f.destination))
		if !errors.Is(result, unix.EINPROGRESS) && !errors.Is(result, unix.EALREADY) {
			return true
		}
		code, _ := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_ERROR)
		result = syscall.Errno(code)
		// An error that came after the handshake refused nothing.
		if _, err := unix.Getpeername(int(fd)); err == nil {
			result = nil
			return true
		}
		return code != 0
	}
	_ = f.socket.SetDeadline(time.Now().Add(timeout))
	err = raw.Write(settled)
	return cmp.Or(err, result)
}

func (f *flow) ask(timeout time.Duration) error {
	_ = f.socket.SetDeadline(time.Now().Add(timeout))
	_, err := f.socket.WriteString("?")
	// A UDP sender on the node gets EPERM from a drop and a reject alike, and EINVAL from a blackhole route. What
	// comes back, if anything, tells them apart as it does for any other client.
	if err != nil && !errors.Is(err, unix.EPERM) && !errors.Is(err, unix.EINVAL) {
		return err
	}
	report := make([]byte, 128)
	n, err := f.socket.Read(report)
	if err != nil {
		return err
	}
	var text string
	_, err = fmt.Sscan(string(report[:n]), &text, &f.endpointMSS)
	if err != nil {
		return err
	}
	source, err := netip.ParseAddrPort(text)
	if err != nil {
		return err
	}
	if !slices.Contains(f.seenAs, source) {
		f.seenAs = append(f.seenAs, source)
	}
	f.answers++
	return nil
}
