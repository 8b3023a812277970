package netlab

import (
	"context"
	"net"
	"net/http"
	"net/netip"
	"time"
)

// DialContext connects from inside the namespace. The address must be a literal
// one, since names are resolved outside.
func (ns *Namespace) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	return ns.DialWith(ctx, &net.Dialer{}, network, address)
}

// DialWith is DialContext for a dialer with a source address or socket options.
func (ns *Namespace) DialWith(ctx context.Context, dialer *net.Dialer, network, address string) (conn net.Conn, err error) {
	err = ns.Do(func() error {
		conn, err = dialer.DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// ListenTCP opens a plain TCP listener inside the namespace.
func (ns *Namespace) ListenTCP(at netip.AddrPort) (*net.TCPListener, error) {
	var config net.ListenConfig
	config.SetMultipathTCP(false)
	var listener net.Listener
	err := ns.Do(func() (err error) {
		listener, err = config.Listen(context.Background(), "tcp"+familyDigit(at.Addr()), at.String())
		return err
	})
	tcp, _ := listener.(*net.TCPListener)
	return tcp, err
}

// ListenUDP opens an unconnected UDP socket inside the namespace.
func (ns *Namespace) ListenUDP(at netip.AddrPort) (conn *net.UDPConn, err error) {
	err = ns.Do(func() error {
		conn, err = net.ListenUDP("udp"+familyDigit(at.Addr()), net.UDPAddrFromAddrPort(at))
		return err
	})
	return conn, err
}

// HTTPClient returns a client that makes a new connection from inside the
// namespace for each request.
func (ns *Namespace) HTTPClient(timeout time.Duration) *http.Client {
	return &http.Client{
		Timeout:   timeout,
		Transport: &http.Transport{DialContext: ns.DialContext, DisableKeepAlives: true},
	}
}

func familyDigit(addr netip.Addr) string {
	if addr.Is4() {
		return "4"
	}
	return "6"
}
