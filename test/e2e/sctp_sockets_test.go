//go:build qemu

// This needs a kernel with SCTP sockets, so `make test-kernels` runs it.

package e2e

import (
	"io"
	"net/netip"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/netlab/echo"
	"github.com/sluice-proxy/sluice/test/lab"
)

func sctpSocket(t *testing.T, host *lab.Host, addr netip.AddrPort) (fd int, to unix.Sockaddr) {
	domain := unix.AF_INET6
	to = (&unix.SockaddrInet6{Addr: addr.Addr().As16(), Port: int(addr.Port())})
	if addr.Addr().Is4() {
		domain, to = unix.AF_INET, &unix.SockaddrInet4{Addr: addr.Addr().As4(), Port: int(addr.Port())}
	}
	lab.Must(t, host.Do(func() (err error) {
		fd, err = unix.Socket(domain, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, unix.IPPROTO_SCTP)
		return err
	}))
	return fd, to
}

func TestSCTPSockets(t *testing.T) {
	for _, offloads := range []bool{true, false} {
		l := lab.New(t, lab.Options{NoOffloads: !offloads})
		client, server := l.Node1.AddPod(t, "client"), l.Node2.AddPod(t, "server")
		service := sctpService(t, l, server)
		l.Node1.StartSluice(t)
		for _, family := range lab.Families {
			listener, at := sctpSocket(t, server.Host, server.At(family, 9000))
			lab.Must(t, unix.Bind(listener, at))
			lab.Must(t, unix.Listen(listener, 1))
			for from, to := range map[*lab.Host]netip.AddrPort{client.Host: service.ClusterIP(family),
				l.Outside: service.NodePort(l.Node1.IP(family))} {
				exchangeOverSCTP(t, listener, from, to)
			}
			lab.Must(t, unix.Close(listener))
		}
	}
}

func exchangeOverSCTP(t *testing.T, listener int, from *lab.Host, to netip.AddrPort) {
	const size = 20_000
	dialled, remote := sctpSocket(t, from, to)
	client := os.NewFile(uintptr(dialled), "client")
	defer client.Close()
	lab.Must(t, unix.Connect(dialled, remote))
	accepted, _, err := unix.Accept4(listener, unix.SOCK_CLOEXEC)
	lab.Must(t, err)
	server := os.NewFile(uintptr(accepted), "server")
	defer server.Close()
	for _, ends := range [][2]io.ReadWriter{{client, server}, {server, client}} {
		_, err := ends[0].Write(echo.Payload(1, size))
		lab.Must(t, err)
		got := make([]byte, size)
		if _, err := io.ReadFull(ends[1], got); err != nil || string(got) != string(echo.Payload(1, size)) {
			t.Errorf("the message between %s and %s arrived changed: %v", from.Name(), to, err)
		}
	}
}
