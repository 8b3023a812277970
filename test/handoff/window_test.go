package handoff

import (
	"errors"
	"io"
	"net"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/internal/netlab/echo"
	"github.com/sluice-proxy/sluice/test/lab"
)

// After a quiet hand-off, a sender still goes by the relay's window, which may be far larger than its peer's.
func TestASenderThatOvershootsItsPeersWindowAfterAHandOff(t *testing.T) {
	t.Parallel()
	for name, clientSends := range map[string]bool{"endpoint": false, "client": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := lab.New(t, lab.Options{})
			pod, server := l.Node1.AddPod(t, "client"), l.Node2.AddPod(t, "web")
			clients := []*lab.Host{l.Node1.Host, pod.Host, l.Outside}
			receivers := map[bool][]*lab.Host{false: clients, true: {server.Host}}[clientSends]
			for _, receiver := range receivers {
				lab.Must(t, receiver.SetSysctls("net.ipv4.tcp_rmem=4096 4096 4096"))
			}
			handedOff, served := make(chan struct{}), make(chan error, 1)
			web := l.Service("web", server.Handle(t, 8080, func(conn *net.TCPConn) {
				served <- playBurst(conn, !clientSends, func() { <-handedOff })
			})).WithNodePort()
			l.Apply(t, web)
			// The bypass would loosen conntrack's check by itself, a moment later.
			l.Node1.StartSluice(t, "--default-lane=relay", "--bypass=false")
			for _, client := range clients {
				for _, family := range lab.Families {
					conn, err := client.Dial(lab.TCP, web.NodePort(l.Node1.IP(family)), lab.Patience)
					lab.Must(t, err)
					err = playBurst(conn, clientSends, func() {
						l.Node1.AwaitCarrier(t, conn.Source(), "handoff", nil)
						handedOff <- struct{}{}
					})
					if err := errors.Join(err, <-served, conn.Close()); err != nil {
						t.Errorf("%s over %s: %v", client.Name(), family, err)
					}
				}
			}
		})
	}
}

// playBurst is one end of a connection. Each end sends a byte, so that the other learns the relay's window.
func playBurst(conn net.Conn, sends bool, awaitHandoff func()) error {
	const size = 1 << 16
	err := conn.SetDeadline(time.Now().Add(lab.Patience))
	_, writeErr := conn.Write([]byte{0})
	_, readErr := conn.Read(make([]byte, 1))
	err = errors.Join(err, writeErr, readErr)
	awaitHandoff()
	if !sends {
		return errors.Join(err, echo.Verify(conn, 1, size))
	}
	_, writeErr = io.CopyN(conn, echo.Pattern(1), size)
	return errors.Join(err, writeErr)
}
