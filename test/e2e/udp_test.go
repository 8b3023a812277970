package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/netlab/echo"
	"github.com/sluice-proxy/sluice/test/internal/each"
	"github.com/sluice-proxy/sluice/test/lab"
)

func dialUDP(t *testing.T, client *lab.Host, to netip.AddrPort) *lab.Conn {
	t.Helper()
	conn, err := client.Dial(lab.UDP, to, lab.Brief)
	lab.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func awaitServer(t *testing.T, conn *lab.Conn, name string) {
	t.Helper()
	lab.Eventually(t, name+" to answer the same socket", func() error {
		if reply, err := conn.Ask(); err != nil || reply.Server != name {
			return fmt.Errorf("got %+v: %w", reply, err)
		}
		return nil
	})
}

func TestOneSocketFollowsItsService(t *testing.T) {
	eachCarrier(t, func(t *testing.T, flag string) {
		l := lab.New(t, lab.Options{})
		client := l.Node1.AddPod(t, "client")
		web, servers := threeServers(t, l)
		daemon := l.Node1.StartSluice(t, flag)
		conns := []*lab.Conn{
			dialUDP(t, client.Host, web.ClusterIP(lab.IPv4)), dialUDP(t, l.Node1.Host, web.ClusterIP(lab.IPv6)),
		}
		step := func(server *lab.Server) {
			for _, conn := range conns {
				awaitServer(t, conn, server.Host.Name())
				for range 8 { // enough for a hand-off
					awaitServer(t, conn, server.Host.Name())
				}
			}
		}

		for _, conn := range conns {
			if _, err := conn.Ask(); err == nil {
				t.Fatal("a Service answered before it existed")
			}
		}
		l.Apply(t, web.SetEndpoints(servers[0]))
		step(servers[0])

		l.Apply(t, web.SetEndpoints(servers[0].Endpoint().Unready(), servers[1]))
		step(servers[1])

		daemon.Stop(t)
		l.Apply(t, web.SetEndpoints(servers[2]))
		daemon.Restart(t)
		step(servers[2])
	})
}

func TestAOneWaySenderLeavesADeletedService(t *testing.T) {
	eachCarrier(t, func(t *testing.T, flag string) {
		l := lab.New(t, lab.Options{})
		client, server := l.Node1.AddPod(t, "client"), l.Node2.AddPod(t, "server").Serve(t, 8080)
		web := l.Service("web", server)
		l.Apply(t, web)
		l.Node1.StartSluice(t, flag)
		socket, err := client.ListenUDP(client.At(lab.IPv4, 0))
		lab.Must(t, err)
		defer socket.Close()
		delivered := func() int {
			before := server.Datagrams()
			for range 10 {
				_, _ = socket.WriteToUDPAddrPort([]byte("metric"), web.ClusterIP(lab.IPv4))
				time.Sleep(5 * time.Millisecond)
			}
			// A round trip beside the Service shows that the server has read all that came.
			client.Ask(t, lab.UDP, server.Host.At(lab.IPv4, 8080))
			return server.Datagrams() - before - 1
		}
		for _, change := range []func(){func() { l.Apply(t, web.SetEndpoints()) }, func() { l.Delete(t, web) }} {
			l.Apply(t, web.SetEndpoints(server))
			l.Settle(t)
			if delivered() == 0 {
				t.Fatal("nothing arrived while the endpoint was listed")
			}
			change()
			lab.Eventually(t, "the datagrams to stop", func() error {
				if count := delivered() + delivered(); count > 0 {
					return fmt.Errorf("%d arrived", count)
				}
				return nil
			})
		}
	})
}

func TestALateReplyOutlivesItsEndpointsReadiness(t *testing.T) {
	each.Lane(t, func(t *testing.T, _, flag string) {
		l := lab.New(t, lab.Options{})
		client, slow := l.Node1.AddPod(t, "client"), l.Node2.AddPod(t, "slow")
		socket, err := slow.ListenUDP(slow.At(lab.IPv4, 8080))
		lab.Must(t, err)
		defer socket.Close()
		web := l.Service("web", slow.Endpoint(8080))
		l.Apply(t, web)
		l.Node1.StartSluice(t, flag)
		conn := dialUDP(t, client.Host, web.ClusterIP(lab.IPv4)).Conn
		deadline, buffer := time.Now().Add(lab.Patience), make([]byte, 16)
		lab.Must(t, errors.Join(conn.SetDeadline(deadline), socket.SetDeadline(deadline)))
		_, err = conn.Write([]byte("question"))
		lab.Must(t, err)
		_, asker, err := socket.ReadFromUDPAddrPort(buffer)
		lab.Must(t, err)

		l.Apply(t, web.SetEndpoints(slow.Endpoint(8080).Unready(), l.Node2.AddPod(t, "other").Serve(t, 8080)))
		client.Await(t, lab.UDP, web.ClusterIP(lab.IPv4), "other")
		_, err = socket.WriteToUDPAddrPort([]byte("answer"), asker)
		lab.Must(t, err)
		if n, err := conn.Read(buffer); string(buffer[:n]) != "answer" {
			t.Errorf("the client read %q, %v", buffer[:n], err)
		}
	})
}

func TestLargeDatagrams(t *testing.T) {
	eachCarrier(t, func(t *testing.T, flag string) {
		l := lab.New(t, lab.Options{NoOffloads: true})
		routed, bridged := l.Node1.AddPod(t, "routed"), l.Node1.AddBridgedPod(t, "bridged")
		var services []*lab.Service
		for _, host := range []*lab.Host{l.Node2.AddPod(t, "remote").Host, bridged.Host, l.Node1.Host,
			l.AddNeighbour(t, "external", 50)} {
			services = append(services, l.Service(host.Name(), host.Serve(t, 8080)).WithNodePort())
			l.Apply(t, services[len(services)-1])
		}
		l.Node1.StartSluice(t, flag)
		try := func(client *lab.Host, service *lab.Service, to netip.AddrPort) {
			conn, _ := client.Open(t, lab.UDP, to)
			for i, size := range []int{0, 1, 1473, 4097, 65000, 0, 1473, 65000} {
				if err := conn.Echo(echo.Payload(uint64(i), size)); err != nil {
					t.Fatalf("%d bytes from %s by %s to %s: %v", size, client.Name(), to, service.Name, err)
				}
			}
		}
		for _, service := range services {
			for _, family := range lab.Families {
				for _, client := range []*lab.Host{routed.Host, bridged.Host, l.Node1.Host, l.Outside} {
					try(client, service, service.ClusterIP(family))
					try(client, service, service.NodePort(l.Node1.IP(family)))
				}
				try(l.Node1.Host, service, service.NodePort(lab.Loopback.IP(family)))
			}
		}
	})
}

// No router may fragment IPv6, so a piece that is larger than the sender's would be lost.
func TestRelayedIPv6FragmentsFitThePodsLinks(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{PodMTU: 1400})
	client, server := l.Node1.AddPod(t, "client"), l.Node2.AddPod(t, "server")
	web := l.Service("web", server.Serve(t, 8080))
	l.Apply(t, web)
	l.Node1.StartSluice(t, "--handoff=false")
	conn, _ := client.Open(t, lab.UDP, web.ClusterIP(lab.IPv6))
	lab.Must(t, conn.Echo(echo.Payload(1, 1340)))
	if counters := server.Exec(t, "cat",
		"/proc/net/snmp6"); !regexp.MustCompile(`Ip6ReasmReqds\s+0\n`).MatchString(counters) {
		t.Error("a datagram that fits every link arrived in fragments")
	}
	lab.Must(t, conn.Echo(echo.Payload(2, 4097)))
}

// QUIC libraries hand the kernel many datagrams in one packet.
func TestSegmentedDatagrams(t *testing.T) {
	const size, count = 1200, 10
	eachCarrier(t, func(t *testing.T, flag string) {
		n := newNeighbourhood(t)
		n.Node1.StartSluice(t, flag)
		for _, client := range n.clients {
			for _, service := range n.services {
				for _, family := range lab.Families {
					conn, reply := client.Open(t, lab.UDP, service.NodePort(n.Node1.IP(family)))
					lab.Must(t, keepTalking(conn, reply))
					if err := sendSegmented(conn.Conn.(*net.UDPConn), size, count); err != nil {
						t.Errorf("%s from %s to %s: %v", family, client.Name(), service.Name, err)
					}
				}
			}
		}
	})
}

func sendSegmented(conn *net.UDPConn, size, count int) error {
	datagram := echo.Payload(1, size)
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	_ = raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_UDP, unix.UDP_SEGMENT, size) })
	if err == nil {
		_, err = conn.Write(bytes.Repeat(datagram, count))
	}
	for buffer := make([]byte, 2*size); err == nil && count > 0; count-- {
		var n int
		n, err = conn.Read(buffer)
		if err == nil && !bytes.Equal(buffer[:n], datagram) {
			err = fmt.Errorf("%d other bytes came back", n)
		}
	}
	return err
}

func TestAnIdleUDPFlowIsForgotten(t *testing.T) {
	each.Lane(t, func(t *testing.T, _, flag string) {
		l := lab.New(t, lab.Options{})
		client := l.Node1.AddPod(t, "client")
		web := l.Service("web", l.Node1.AddPod(t, "web").Serve(t, 8080))
		l.Apply(t, web)
		l.Node1.StartSluice(t, flag, "--udp-idle-timeout=1s")
		conn, _ := client.Open(t, lab.UDP, web.ClusterIP(lab.IPv4))
		lab.Eventually(t, "the flow to expire", func() error {
			if flows, cached := l.Node1.Flows(t), l.Node1.Metrics(t).Sum("sluice_relay_active_flows"); len(flows) > 0 ||
				cached > 0 {
				return fmt.Errorf("the table has %+v, and the cache %v", flows, cached)
			}
			return nil
		})
		awaitServer(t, conn, "web")
		expectMetric(t, l.Node1, 2, "sluice_flows_total")
	})
}

// TCP would hide the loss behind a retransmission.
func TestADatagramWaitsForItsNeighbourToBeResolved(t *testing.T) {
	eachCarrier(t, func(t *testing.T, flag string) {
		l := lab.New(t, lab.Options{})
		clients := []*lab.Host{l.Node1.Host, l.Node1.AddPod(t, "client").Host, l.Outside}
		var services []*lab.Service
		for _, host := range []*lab.Host{l.Node1.AddPod(t, "routed").Host, l.Node1.AddBridgedPod(t, "bridged").Host,
			l.Node2.AddPod(t, "remote").Host} {
			services = append(services, l.Service(host.Name(), host.Serve(t, 8080)).WithNodePort())
			l.Apply(t, services[len(services)-1])
		}
		l.Node1.StartSluice(t, flag)
		for _, service := range services {
			for _, client := range clients {
				for _, to := range []netip.AddrPort{service.ClusterIP(lab.IPv4), service.ClusterIP(lab.IPv6),
					service.NodePort(l.Node1.IPv4)} {
					lab.Must(t, l.Node1.ForgetNeighbours())
					conn, reply := client.Open(t, lab.UDP, to)
					lab.Must(t, keepTalking(conn, reply))
					lab.Must(t, l.Node1.ForgetNeighbours())
					lab.Expect(t, conn, reply)
				}
			}
		}
	})
}
