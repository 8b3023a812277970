package hostnet

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/internal/nlquery"
)

var serviceRanges = &model.Node{
	ServiceRanges: []netip.Prefix{netip.MustParsePrefix("10.96.0.0/16"), netip.MustParsePrefix("fd00:96::/112")},
}

const (
	rangeRoute4 = "10.96.0.0/16 from 192.0.2.2"
	rangeRoute6 = "fd00:96::/112 from 2001:db8::2"
)

func service(name string, addresses ...string) *model.Service {
	s := &model.Service{Name: model.ServiceName{Namespace: "default", Name: name}, Ports: make([]model.Port, 1)}
	for _, address := range addresses {
		frontend := model.Frontend{Kind: model.ExternalIP, Addr: netip.AddrPortFrom(netip.MustParseAddr(address), 80)}
		s.Ports[0].Frontends = append(s.Ports[0].Frontends, frontend)
	}
	return s
}

// apply gives the Host a full state.
func (r *rig) apply(h *Host, node *model.Node, services ...*model.Service) {
	r.t.Helper()
	must(r.t, h.SetNode(node))
	h.Apply(services)
	r.do(h.Prune)
	must(r.t, h.Status().Err)
}

// ownRoutes describes sluice's routes in the main table.
func (r *rig) ownRoutes() (described []string) {
	r.t.Helper()
	filter := &netlink.Route{Protocol: RouteProtocol}
	routes, err := nlquery.Dump("routes", func() ([]netlink.Route, error) {
		return r.node.Netlink().RouteListFiltered(netlink.FAMILY_ALL, filter, netlink.RT_FILTER_PROTOCOL)
	})
	must(r.t, err)
	for _, route := range routes {
		described = append(described, fmt.Sprintf("%s from %s", route.Dst, route.Src))
	}
	slices.Sort(described)
	return described
}

func (r *rig) expectRoutes(want ...string) {
	r.t.Helper()
	if got := r.ownRoutes(); !slices.Equal(got, want) {
		r.t.Errorf("sluice's routes are %q, want %q", got, want)
	}
}

func (r *rig) awaitRoutes(want ...string) {
	r.t.Helper()
	eventually(r.t, fmt.Sprintf("the routes %q", want), func() bool { return slices.Equal(r.ownRoutes(), want) })
}

func (r *rig) canConnect(to string) bool {
	conn, err := r.node.DialContext(r.t.Context(), "udp", to)
	return err == nil && conn.Close() == nil
}

func TestOnlyFrontendsWithoutARouteGetOne(t *testing.T) {
	r := newRig(t)
	r.node.ip("route add 198.51.100.0/24 via 192.0.2.1")
	frontends := []string{"10.96.0.10:80", "[fd00:96::10]:80", "203.0.113.7:80"}
	if slices.ContainsFunc(frontends, r.canConnect) {
		t.Fatal("a frontend has a route before sluice runs")
	}
	h := r.attach()
	r.apply(h, serviceRanges, service("web", "10.96.0.10", "192.0.2.50", "198.51.100.7", "203.0.113.7"))
	r.expectRoutes(rangeRoute4, "203.0.113.7/32 from 192.0.2.2", rangeRoute6)
	for _, frontend := range frontends {
		if !r.canConnect(frontend) {
			t.Errorf("connect() finds no route to %s", frontend)
		}
	}
	r.apply(h, serviceRanges, service("web"))
	r.expectRoutes(rangeRoute4, rangeRoute6)
}

func TestRoutesFollowTheDefaultRouteOfTheirFamily(t *testing.T) {
	r := newRig(t)
	h := r.attach()
	r.apply(h, serviceRanges)
	r.run(h)
	r.node.ip("-4 route add default via 192.0.2.1")
	r.awaitRoutes(rangeRoute6)
	r.node.ip("-6 route add default via 2001:db8::1")
	r.awaitRoutes()
	r.node.ip("-4 route delete default")
	r.awaitRoutes(rangeRoute4)
}

func TestRoutesComeBack(t *testing.T) {
	r := newRig(t)
	h := r.attach()
	r.apply(h, serviceRanges)
	r.run(h)
	r.node.ip("route delete 10.96.0.0/16", "route delete fd00:96::/112")
	r.awaitRoutes(rangeRoute4, rangeRoute6)
	eventually(t, "both repairs to be counted", func() bool { return h.Status().Repairs[PartRoute] == 2 })

	// The kernel sends no event for an IPv4 route that goes with its source address.
	r.node.ip("address add 198.51.100.2/24 dev eth0", "address delete 192.0.2.2/24 dev eth0")
	r.awaitRoutes("10.96.0.0/16 from 198.51.100.2", rangeRoute6)
}

func TestRoutesPreferTheNodesPrimaryAddress(t *testing.T) {
	r := newRig(t)
	r.node.ip("address add 198.51.100.2/32 dev lo")
	h := r.attach()
	r.apply(h, serviceRanges)
	r.expectRoutes(rangeRoute4, rangeRoute6)
	r.apply(h, &model.Node{
		ServiceRanges: serviceRanges.ServiceRanges, IPs: []netip.Addr{netip.MustParseAddr("198.51.100.2")},
	})
	r.expectRoutes("10.96.0.0/16 from 198.51.100.2", rangeRoute6)
}

func TestAPredecessorsRoutesStayUntilEveryServiceIsKnown(t *testing.T) {
	r := newRig(t)
	first := r.attach()
	r.apply(first, new(model.Node), service("gone", "203.0.113.1"), service("kept", "203.0.113.2"))
	first.Close()

	second := r.attach()
	r.expectRoutes("203.0.113.1/32 from 192.0.2.2", "203.0.113.2/32 from 192.0.2.2")
	r.apply(second, new(model.Node), service("kept", "203.0.113.2"))
	r.expectRoutes("203.0.113.2/32 from 192.0.2.2")
}
