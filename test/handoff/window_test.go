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

// After a quiet hand-off, a sender still goes by the relay's window. If that were wider than its peer's, the conntrack of
// the endpoint's node would find the next burst invalid, and could lose track of the connection for good.
func TestABurstAfterAHandOffFitsThePeersWindow(t *testing.T) {
	t.Parallel()
	eachSender(t, func(t *testing.T, b *bursts) {
		b.Node1.StartSluice(t, burstFlags...)
		b.play(t, func() {})
		for _, node := range []*lab.Node{b.Node1, b.Node2} {
			if drops, err := node.InvalidDrops(); drops != 0 || err != nil {
				t.Errorf("%s dropped %d invalid packets: %v", node.Name(), drops, err)
			}
		}
	})
}

// A daemon with hand-off turned off advertises wide windows, which its successor cannot take back.
func TestASenderThatOvershootsItsPeersWindowIsNotReset(t *testing.T) {
	t.Parallel()
	eachSender(t, func(t *testing.T, b *bursts) {
		b.Node1.StartSluice(t, append([]string{"--handoff=false"}, burstFlags...)...)
		b.play(t, func() { b.Node1.StartSluice(t, burstFlags...) })
	})
}

// The bypass would loosen conntrack's check by itself.
var burstFlags = []string{"--default-lane=relay", "--bypass=false"}

// bursts is a lab in which one end of each connection has a tiny window, and the other sends it a burst.
type bursts struct {
	*lab.Lab
	clients     []*lab.Host
	web         *lab.Service
	accepted    chan net.Conn
	clientSends bool
}

func eachSender(t *testing.T, test func(*testing.T, *bursts)) {
	for name, clientSends := range map[string]bool{"endpoint": false, "client": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := lab.New(t, lab.Options{})
			b := &bursts{Lab: l, accepted: make(chan net.Conn), clientSends: clientSends}
			server := l.Node2.AddPod(t, "web")
			b.web = l.Service("web", server.Handle(t, 8080, func(conn *net.TCPConn) {
				b.accepted <- conn
				<-t.Context().Done()
			})).WithNodePort()
			l.Apply(t, b.web)
			b.clients = []*lab.Host{l.Node1.Host, l.Node1.AddPod(t, "client").Host, l.Outside}
			for _, receiver := range map[bool][]*lab.Host{false: b.clients, true: {server.Host}}[clientSends] {
				lab.Must(t, receiver.SetSysctls("net.ipv4.tcp_rmem=4096 4096 4096"))
			}
			test(t, b)
		})
	}
}

// play opens a connection from each client in each family, calls opened, and sends the bursts after the hand-offs.
func (b *bursts) play(t *testing.T, opened func()) {
	ends := map[*lab.Conn]net.Conn{}
	for _, client := range b.clients {
		for _, family := range lab.Families {
			conn, err := client.Dial(lab.TCP, b.web.NodePort(b.Node1.IP(family)), lab.Patience)
			lab.Must(t, err)
			defer conn.Close()
			ends[conn] = <-b.accepted
			// Each end sends a byte, so that the other learns the relay's window.
			lab.Must(t, errors.Join(transfer(conn, ends[conn], 1), transfer(ends[conn], conn, 1)))
		}
	}
	opened()
	for client, server := range ends {
		b.Node1.AwaitCarrier(t, client.Source(), "handoff", nil)
		from, to := server, net.Conn(client)
		if b.clientSends {
			from, to = to, from
		}
		if err := transfer(from, to, 1<<14); err != nil {
			t.Errorf("from %s to %s: %v", from.LocalAddr(), from.RemoteAddr(), err)
		}
	}
}

func transfer(from, to net.Conn, size int64) error {
	deadline := time.Now().Add(lab.Patience)
	if err := errors.Join(from.SetDeadline(deadline), to.SetDeadline(deadline)); err != nil {
		return err
	}
	sent := make(chan error, 1)
	go func() {
		_, err := io.CopyN(from, echo.Pattern(1), size)
		sent <- err
	}()
	return errors.Join(echo.Verify(to, 1, size), <-sent)
}
