package transparency

import (
	"bytes"
	"net"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/test/lab"
)

type datagram struct {
	socket  *net.UDPConn
	from    netip.AddrPort
	payload []byte
}

// receive waits for one datagram.
func receive(socket *net.UDPConn, deadline time.Time) (datagram, error) {
	_ = socket.SetReadDeadline(deadline)
	buffer := make([]byte, 1500)
	n, from, err := socket.ReadFromUDPAddrPort(buffer)
	from = netip.AddrPortFrom(from.Addr().Unmap(), from.Port())
	return datagram{socket, from, bytes.Clone(buffer[:n])}, err
}

// exchange sends a datagram from an unconnected socket, and returns the next one that comes from anywhere.
func exchange(socket *net.UDPConn, to netip.AddrPort, payload string) (datagram, error) {
	_, err := socket.WriteToUDPAddrPort([]byte(payload), to)
	if err != nil {
		return datagram{}, err
	}
	return receive(socket, time.Now().Add(lab.Patience))
}

// handleUDP calls handle for each datagram to a port of the host, on a goroutine of its own, until t ends.
func handleUDP(t *testing.T, host *lab.Host, port int, handle func(datagram)) lab.Endpoint {
	t.Helper()
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	for _, family := range lab.Families {
		socket, err := host.ListenUDP(host.At(family, port))
		lab.Must(t, err)
		t.Cleanup(func() { _ = socket.Close() })
		running.Go(func() {
			for {
				request, err := receive(socket, time.Time{})
				if err != nil {
					return
				}
				running.Go(func() { handle(request) })
			}
		})
	}
	return host.Endpoint(port)
}
