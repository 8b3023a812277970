//go:build qemu

// This needs a kernel with SCTP sockets, so it runs under QEMU.

package e2e

import (
	"errors"
	"io"
	"net/netip"
	"os"
	"testing"
	"time"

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
	// A signal of Go's runtime restarts the call, which then finds its own association under way or established.
	err := unix.Connect(dialled, remote)
	for deadline := time.Now().Add(lab.Patience); errors.Is(err, unix.EALREADY) && time.Now().Before(deadline); {
		time.Sleep(10 * time.Millisecond)
		err = unix.Connect(dialled, remote)
	}
	if !errors.Is(err, unix.EISCONN) {
		lab.Must(t, err)
	}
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
