package e2e

import (
	"net/netip"
	"testing"

	"github.com/sluice-proxy/sluice/internal/netlab"
	"github.com/sluice-proxy/sluice/internal/netlab/echo"
	"github.com/sluice-proxy/sluice/test/lab"
)

func nodePortLab(t *testing.T) (*lab.Lab, *lab.Service) {
	l := lab.New(t, lab.Options{})
	web := l.Service("web", l.Node2.AddPod(t, "web").Serve(t, 8080)).WithNodePort()
	l.Apply(t, web)
	return l, web
}

func TestAHostProcessKeepsItsLoopbackPort(t *testing.T) {
	t.Parallel()
	l, web := nodePortLab(t)
	held := web.NodePort(lab.Loopback.IPv4)
	host, err := echo.Serve(l.Node1.Namespace, "host-process", held)
	lab.Must(t, err)
	daemon := l.Node1.StartSluice(t)
	expect := func(to netip.AddrPort, server string) {
		t.Helper()
		for _, protocol := range lab.Protocols {
			if reply := l.Node1.Ask(t, protocol, to); reply.Server != server {
				t.Errorf("%s %s was answered by %s, want %s", protocol, to, reply.Server, server)
			}
		}
	}

	expect(held, "host-process")
	expect(web.NodePort(lab.Loopback.IPv6), "web")
	expect(web.NodePort(l.Node1.IPv4), "web")
	daemon.AwaitLog(t, "a host process listens on", held.String(), "default/web")
	l.Node1.AwaitMetric(t, 2, "sluice_localhost_nodeports", "state=held")
	host.Close()
	expect(held, "web")
}

func TestLoopbackIsTheNodesAlone(t *testing.T) {
	t.Parallel()
	l, web := nodePortLab(t)
	pod, neighbour := l.Node1.AddPod(t, "pod"), l.AddNeighbour(t, "neighbour", 50)
	private := netip.AddrPortFrom(lab.Loopback.IPv4, 9000)
	server, err := echo.Serve(l.Node1.Namespace, "private", private)
	lab.Must(t, err)
	defer server.Close()
	l.Node1.StartSluice(t)

	eachKind(func(protocol lab.Protocol, family lab.Family) {
		expectOutcome(t, pod.Host, protocol, web.NodePort(lab.Loopback.IP(family)), lab.Refused)
	})

	// The neighbour sends its packets for 127.0.0.1 to the node.
	lab.Must(t, neighbour.DeleteAddress("lo", netip.MustParsePrefix("127.0.0.1/8")))
	lab.Must(t, neighbour.SetSysctls("net.ipv4.conf.all.route_localnet=1"))
	lab.Must(t, neighbour.SetRoutes(netlab.Route{To: netlab.Only(lab.Loopback.IPv4), Via: l.Node1.IPv4}))
	for _, protocol := range lab.Protocols {
		expectOutcome(t, neighbour, protocol, private, lab.Dropped)
		expectOutcome(t, neighbour, protocol, web.NodePort(lab.Loopback.IPv4), lab.Dropped)
	}
	if value, err := l.Node1.Sysctl("net.ipv4.conf.all.route_localnet"); value != "0" {
		t.Errorf("route_localnet is %q, %v", value, err)
	}
	if seen := server.Connections() + server.Datagrams(); seen > 0 {
		t.Errorf("the loopback listener saw %d flows", seen)
	}
	expectMetric(t, l.Node1, 0, "sluice_flows_total")
}

func TestNodePortAddresses(t *testing.T) {
	t.Parallel()
	l, web := nodePortLab(t)
	secondary := lab.NodeNetwork.Nth(111).IPv4
	for i, c := range []struct {
		flag                          string
		primary, secondary, localhost bool
	}{
		{"--v=2", true, true, true},
		{"--proxy-mode=nftables", true, false, true},
		{"--iptables-localhost-nodeports=false", true, true, false},
		{"--nodeport-addresses=primary", true, false, false},
		{"--nodeport-addresses=" + netlab.Only(secondary).String(), false, true, false},
	} {
		daemon := l.Node1.StartSluice(t, c.flag)
		if i == 0 { // an address that comes while the daemon runs
			lab.Must(t, l.Node1.AddAddresses(lab.Uplink, netip.PrefixFrom(secondary, 24)))
			l.Outside.Await(t, lab.TCP, web.NodePort(secondary))
		}
		outcome := map[bool]lab.Outcome{true: lab.Answered, false: lab.Refused}
		expectOutcome(t, l.Outside, lab.TCP, web.NodePort(l.Node1.IPv4), outcome[c.primary])
		expectOutcome(t, l.Outside, lab.TCP, web.NodePort(secondary), outcome[c.secondary])
		expectOutcome(t, l.Node1.Host, lab.TCP, web.NodePort(lab.Loopback.IPv4), outcome[c.localhost])
		daemon.Stop(t)
	}
}
