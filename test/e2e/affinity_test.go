package e2e

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/test/internal/each"
	"github.com/sluice-proxy/sluice/test/lab"
)

func soleServer(t *testing.T, client *lab.Host, protocol lab.Protocol, to netip.AddrPort) string {
	t.Helper()
	tally := client.Tally(t, protocol, to, 20)
	for server, count := range tally {
		if count == 20 {
			return server
		}
	}
	t.Fatalf("a pinned client reached %v", tally)
	return ""
}

func TestAffinity(t *testing.T) {
	each.Lane(t, func(t *testing.T, lane, flag string) {
		l := lab.New(t, lab.Options{})
		client := l.Node1.AddPod(t, "client").Host
		web, servers := threeServers(t, l)
		l.Apply(t, web.WithAffinity(3600).WithNodePort())
		daemon := l.Node1.StartSluice(t, flag)
		to := web.ClusterIP(lab.IPv6)
		soleServer(t, client, lab.UDP, to)
		pinned := soleServer(t, client, lab.TCP, to)
		expect := func(when string, to netip.AddrPort) {
			t.Helper()
			if got := soleServer(t, client, lab.TCP, to); got != pinned {
				t.Errorf("%s the client reached %s, want %s", when, got, pinned)
			}
		}

		expect("by another frontend", web.NodePort(l.Node1.IPv6))
		daemon.Restart(t)
		expect("after a restart", to)
		l.Apply(t, web.WithLane(each.Lanes[1-slices.Index(each.Lanes, lane)]))
		l.Settle(t)
		expect("on the other lane", to)
		l.Apply(t, web.WithLane(lane))
		l.Settle(t)

		dead := slices.IndexFunc(servers, func(s *lab.Server) bool { return s.Host.Name() == pinned })
		servers[dead].Close()
		pinned = client.Ask(t, lab.TCP, to).Server
		servers[dead].Host.Serve(t, 8080)
		expect("after a retry", to)

		web.Endpoints = slices.DeleteFunc(web.Endpoints, func(e lab.Endpoint) bool {
			return slices.ContainsFunc(servers, func(s *lab.Server) bool {
				return s.Host.Name() == pinned && s.Host.Addresses == e.Addresses
			})
		})
		l.Apply(t, web)
		l.Settle(t)
		if got := soleServer(t, client, lab.TCP, to); got == pinned {
			t.Errorf("the client still reaches %s, which has left", got)
		}
	})
}

// With many clients, some must move once their pins are gone.
func TestPinsEnd(t *testing.T) {
	each.Lane(t, func(t *testing.T, _, flag string) {
		l := lab.New(t, lab.Options{})
		var clients []*lab.Host
		for i := range 8 {
			clients = append(clients, l.Node1.AddPod(t, fmt.Sprint("client-", i)).Host)
		}
		web, _ := threeServers(t, l)
		l.Apply(t, web.WithAffinity(3600))
		l.Node1.StartSluice(t, flag)
		pins := func() (servers []string) {
			for _, client := range clients {
				eachKind(func(protocol lab.Protocol, family lab.Family) {
					servers = append(servers, client.Ask(t, protocol, web.ClusterIP(family)).Server)
				})
			}
			return servers
		}
		first := pins()
		l.Apply(t, web.WithAffinity(1800))
		l.Settle(t)
		if slices.Equal(first, pins()) {
			t.Error("the pins outlived a change of the timeout")
		}
		l.Apply(t, web.WithAffinity(1))
		l.Settle(t)
		first = pins()
		time.Sleep(1100 * time.Millisecond)
		if slices.Equal(first, pins()) {
			t.Error("the pins outlived their timeout")
		}
	})
}
