package e2e

import (
	"errors"
	"fmt"
	"io"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sluice-proxy/sluice/test/lab"
)

func TestServicesOutliveTheDaemon(t *testing.T) {
	t.Parallel()
	for name, stop := range map[string]func(*testing.T, *lab.Sluice){
		"stopped": func(t *testing.T, s *lab.Sluice) { s.Stop(t) },
		"killed":  func(_ *testing.T, s *lab.Sluice) { s.Kill() },
		"frozen":  func(t *testing.T, s *lab.Sluice) { s.Freeze(t) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := lab.New(t, lab.Options{})
			client := l.Node1.AddPod(t, "client")
			web, _ := threeServers(t, l)
			l.Apply(t, web.WithNodePort())
			daemon := l.Node1.StartSluice(t, "--handoff=false")
			flows := map[*lab.Conn]lab.Reply{}
			for i := range 100 {
				conn, reply := client.Open(t, lab.UDP, web.NodePort(l.Node1.IP(lab.Families[i%2])))
				flows[conn] = reply
			}
			expectFlowsUnmoved := func() {
				for conn, reply := range flows {
					lab.Expect(t, conn, reply)
				}
			}

			stop(t, daemon)
			client.Await(t, lab.UDP, web.ClusterIP(lab.IPv4))
			eachKind(func(protocol lab.Protocol, family lab.Family) {
				client.Ask(t, protocol, web.ClusterIP(family))
				l.Node1.Ask(t, protocol, web.ClusterIP(family))
				l.Outside.Ask(t, protocol, web.NodePort(l.Node1.IP(family)))
			})
			expectFlowsUnmoved()

			if daemon.Exited() {
				daemon.Restart(t)
			} else {
				daemon.Thaw()
			}
			l.Node1.Await(t, lab.TCP, web.NodePort(lab.Loopback.IPv4))
			expectFlowsUnmoved()
			conn, _ := client.Open(t, lab.TCP, web.ClusterIP(lab.IPv4))
			l.Node1.AwaitCarrier(t, conn.Source(), "relay", nil)
		})
	}
}

// A takeover of many connections on a busy node stops the heartbeat just as a freeze does.
func TestLocalhostFlowsWaitForALateRelay(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{})
	web, _ := threeServers(t, l)
	l.Apply(t, web.WithNodePort())
	daemon := l.Node1.StartSluice(t)
	daemon.Freeze(t)
	l.Node1.Await(t, lab.TCP, web.ClusterIP(lab.IPv4))

	waiting := make([]*lab.Conn, 4)
	var dialling errgroup.Group
	for i := range waiting {
		dial := func() (err error) {
			if waiting[i], err = l.Node1.Dial(lab.Protocols[i/2], web.NodePort(lab.Loopback.IP(lab.Families[i%2])),
				lab.Patience); err != nil {
				return err
			}
			t.Cleanup(func() { _ = waiting[i].Close() })
			_, first := io.WriteString(waiting[i], "one")
			_, second := io.WriteString(waiting[i], "two")
			return errors.Join(first, second)
		}
		dialling.Go(dial)
	}
	lab.Eventually(t, "every client to wait", func() error {
		if flows := l.Node1.Flows(t, "--carrier=relay"); len(flows) < len(waiting) {
			return fmt.Errorf("the table has %+v", flows)
		}
		return nil
	})
	daemon.Thaw()
	lab.Must(t, dialling.Wait())
	for _, conn := range waiting {
		lab.Must(t, conn.SetDeadline(time.Now().Add(lab.Patience)))
		if conn.LocalAddr().Network() == "tcp" {
			_, err := conn.Greeting()
			lab.Must(t, err)
		}
		echoed := make([]byte, len("onetwo"))
		if _, err := io.ReadFull(conn, echoed); string(echoed) != "onetwo" {
			t.Errorf("%s to %s got back %q: %v", conn.LocalAddr().Network(), conn.RemoteAddr(), echoed, err)
		}
	}

	daemon.Kill()
	eachKind(func(protocol lab.Protocol, family lab.Family) {
		l.Node1.AwaitOutcome(t, protocol, web.NodePort(lab.Loopback.IP(family)), lab.Refused)
	})
}

func TestHandedOffFlowsOutliveTheDaemon(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{})
	clients := []*lab.Host{
		l.Node1.AddPod(t, "routed").Host, l.Node1.AddBridgedPod(t, "bridged").Host, l.Node1.Host, l.Outside,
		l.Node1.AddPodWith(t, "tun", lab.PodOptions{Cable: &lab.Cable{Bare: true}}).Host,
	}
	web, _ := threeServers(t, l)
	l.Apply(t, web.WithLoadBalancer())
	daemon := l.Node1.StartSluice(t)
	idle := daemon.Descriptors(t)
	flows := map[*lab.Conn]lab.Reply{}
	for _, client := range clients {
		eachKind(func(protocol lab.Protocol, family lab.Family) {
			conn, reply := l.Node1.OpenInKernel(t, client, protocol, web.LoadBalancerIP(family))
			flows[conn] = reply
		})
	}
	l.Node1.AwaitMetric(t, float64(len(flows)), "sluice_handoffs_total")
	if more := daemon.Descriptors(t) - idle; more > 5 {
		t.Errorf("the daemon still holds %d descriptors for %d connections", more, len(flows)/2)
	}
	inGo, _ := l.Node1.Open(t, lab.TCP, web.NodePort(lab.Loopback.IPv4))

	daemon.Kill()
	for conn, reply := range flows {
		lab.Expect(t, conn, reply)
		if conn.LocalAddr().Network() == "tcp" {
			lab.Must(t, conn.Stream(1, 300_000))
		}
	}
	if _, err := inGo.Read(make([]byte, 1)); lab.OutcomeOf(err) != lab.Reset {
		t.Errorf("a connection that was still in Go ended with %v, want a reset", err)
	}
}
