package e2e

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/test/internal/each"
	"github.com/sluice-proxy/sluice/test/lab"
)

func openFrom(
	t *testing.T, client *lab.Host, protocol lab.Protocol, port uint16, to netip.AddrPort,
) (*lab.Conn, lab.Reply) {
	t.Helper()
	conn, err := client.DialFrom(protocol, netip.AddrPortFrom(client.IP(lab.FamilyOf(to.Addr())), port), to, lab.Patience)
	lab.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	reply, err := conn.Ask()
	if err != nil {
		t.Fatalf("%s from %s to %s: %v", protocol, conn.Source(), to, err)
	}
	return conn, reply
}

// One client port may reach one endpoint by two Services and by its own address, in any order.
func TestOnePortToOneEndpointByThreeWays(t *testing.T) {
	eachCarrier(t, func(t *testing.T, flag string) {
		l := lab.New(t, lab.Options{})
		client, server := l.Node1.AddPod(t, "client"), l.Node2.AddPod(t, "server").Serve(t, 8080)
		first, second := l.Service("first", server), l.Service("second", server)
		l.Apply(t, first, second)
		l.Node1.StartSluice(t, flag)
		for _, family := range lab.Families {
			own := server.Host.At(family, 8080)
			for i, order := range [][]netip.AddrPort{
				{first.ClusterIP(family), second.ClusterIP(family), own},
				{own, first.ClusterIP(family), second.ClusterIP(family)},
			} {
				flows := map[*lab.Conn]lab.Reply{}
				for _, to := range order {
					conn, reply := openFrom(t, client.Host, lab.TCP, uint16(40000+i), to)
					flows[conn] = reply
				}
				for conn, reply := range flows {
					lab.Must(t, keepTalking(conn, reply))
				}
			}
		}
	})
}

// Gossip and SIP send from the port that they listen on, and a Service may lead back to the sender.
func TestAPodMayReachItselfFromItsOwnPort(t *testing.T) {
	eachCarrier(t, func(t *testing.T, flag string) {
		l := lab.New(t, lab.Options{})
		pod := l.Node1.AddPod(t, "pod")
		gossip := l.Service("gossip", pod.Endpoint(7946))
		l.Apply(t, gossip)
		l.Node1.StartSluice(t, flag)
		for _, family := range lab.Families {
			socket, err := pod.ListenUDP(pod.At(family, 7946))
			lab.Must(t, err)
			t.Cleanup(func() { _ = socket.Close() })
			lab.Must(t, socket.SetDeadline(time.Now().Add(lab.Patience)))
			send := func(to netip.AddrPort) (from netip.AddrPort) {
				_, err := socket.WriteToUDPAddrPort([]byte("hello"), to)
				lab.Must(t, err)
				_, from, err = socket.ReadFromUDPAddrPort(make([]byte, 16))
				lab.Must(t, err)
				return from
			}
			if from := send(send(gossip.ClusterIP(family))); from != gossip.ClusterIP(family) {
				t.Errorf("the reply came from %s, want %s", from, gossip.ClusterIP(family))
			}
		}
	})
}

// Both connections reach the endpoint from one port, so conntrack must give the second another.
func TestOnePortToAServiceAndToItsEndpoint(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{})
	client, server := l.Node1.AddPod(t, "client"), l.Node2.AddPod(t, "server").Serve(t, 8080)
	web := l.Service("web", server)
	l.Apply(t, web)
	l.Node1.StartSluice(t, "--handoff=false")
	const port = 20000
	for _, family := range lab.Families {
		relayed, first := openFrom(t, client.Host, lab.TCP, port, web.ClusterIP(family))
		beside, second := openFrom(t, client.Host, lab.TCP, port, server.Host.At(family, 8080))
		if first.Source.Port() != port {
			t.Errorf("the endpoint sees port %d, want the client's own", first.Source.Port())
		}
		lab.Expect(t, relayed, first)
		lab.Expect(t, beside, second)
	}
}

func TestHostListenersNeitherStealNorBlockPorts(t *testing.T) {
	each.Lane(t, func(t *testing.T, _, flag string) {
		l := lab.New(t, lab.Options{})
		client := l.Node1.AddPod(t, "client")
		web := l.Service("web", l.Node1.AddPod(t, "web").Serve(t, 8080))
		l.Apply(t, web)
		for _, port := range []uint16{lab.ServicePort, 40000} {
			everywhere := netip.AddrPortFrom(netip.IPv4Unspecified(), port)
			listener, err := l.Node1.ListenTCP(everywhere)
			lab.Must(t, err)
			socket, err := l.Node1.ListenUDP(everywhere)
			lab.Must(t, err)
			t.Cleanup(func() { _, _ = listener.Close(), socket.Close() })
		}
		l.Node1.StartSluice(t, flag)
		for _, protocol := range lab.Protocols {
			openFrom(t, client.Host, protocol, 40000, web.ClusterIP(lab.IPv4))
		}
		if _, reply := openFrom(t, client.Host, lab.TCP, 700, web.ClusterIP(lab.IPv4)); reply.Source.Port() >= 1024 {
			t.Errorf("a client with a privileged port was seen as %s", reply.Source)
		}
		// Otherwise the client's own TIME_WAIT sockets use up its ports.
		lab.Must(t, client.SetSysctls("net.ipv4.tcp_max_tw_buckets=1000"))
		client.Tally(t, lab.TCP, web.ClusterIP(lab.IPv4), *shortConnections)
	})
}

// openPatiently is Open for a flow that may lose its first datagrams.
func openPatiently(
	t *testing.T, client *lab.Host, protocol lab.Protocol, to netip.AddrPort,
) (conn *lab.Conn, reply lab.Reply) {
	t.Helper()
	if protocol == lab.TCP {
		return client.Open(t, protocol, to)
	}
	conn, err := client.Dial(protocol, to, lab.Brief)
	lab.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	lab.Eventually(t, "an answer", func() (err error) {
		reply, err = conn.Ask()
		return err
	})
	conn.Timeout = lab.Patience
	return conn, reply
}

// Netfilter cannot know the ports that eBPF masquerades with, so here it is made to pick one.
func TestNetfilterMasqueradesOntoAPortInUse(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{})
	client, server := l.Node1.AddPod(t, "client"), l.AddNeighbour(t, "external", 50).Serve(t, 8080)
	relayed, direct := l.Service("relayed", server).WithNodePort(), l.Service("direct", server).WithLane("direct")
	l.Apply(t, relayed, direct)
	l.Node1.StartSluice(t)
	tables := 0
	eachKind(func(protocol lab.Protocol, family lab.Family) {
		holders := map[*lab.Host]netip.AddrPort{
			l.Outside: relayed.NodePort(l.Node1.IP(family)), l.Node1.Host: direct.ClusterIP(family),
		}
		for from, to := range holders {
			for _, stays := range []bool{true, false} {
				holder, reply := from.Open(t, protocol, to)
				if !stays {
					lab.Must(t, holder.Close())
				}
				tables++
				l.Node1.Nft(t, fmt.Sprintf(`table inet unlucky%d { chain postrouting { type nat hook postrouting priority 50
					th dport 8080 limit rate 1/day burst 1 packets meta l4proto { tcp, udp } masquerade to :%d
				}; }`, tables, reply.Source.Port()))
				lab.Must(t, keepTalking(openPatiently(t, client.Host, protocol, relayed.ClusterIP(family))))
				if stays {
					lab.Expect(t, holder, reply)
				}
			}
		}
	})
	expectMetric(t, l.Node1, 0, "sluice_relay_failures_total", "reason=dial")
	if repeated := l.Node1.TCPCounter(t, "TCPSynRetrans"); repeated > 0 {
		t.Errorf("the relay sent %d SYNs again, where it should have dialled from another port at once", repeated)
	}
}

// A CNI's masquerade keeps a pod's port if it can, and so would give it that of the node's flow.
func TestAPodMayHaveThePortOfTheNodesOwnFlow(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{})
	pod, server := l.Node1.AddPod(t, "client"), l.AddNeighbour(t, "external", 50).Serve(t, 8080)
	service := l.Service("external", server)
	l.Apply(t, service)
	l.Node1.StartSluice(t, "--default-lane=direct")
	eachKind(func(protocol lab.Protocol, family lab.Family) {
		holder, reply := l.Node1.Open(t, protocol, service.ClusterIP(family))
		conn, err := pod.DialFrom(protocol, pod.At(family, int(holder.Source().Port())), service.ClusterIP(family),
			lab.Patience)
		lab.Must(t, err)
		defer conn.Close()
		_, err = conn.Ask()
		lab.Must(t, err)
		lab.Expect(t, holder, reply)
	})
}
