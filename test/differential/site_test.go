package differential

import (
	"fmt"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/netlab"
	"github.com/sluice-proxy/sluice/test/lab"
)

// The side link is a second way from Node1 to Node2's pods, as a tunnel would be. Only marked packets take it.
const (
	sideLink = "side0"
	sideMTU  = 1400
)

var sideNetwork = lab.Network{IPv4: netip.MustParsePrefix("203.0.113.0/24"), IPv6: netip.MustParsePrefix("2001:db8:c::/64")}

// Each mark is one bit, and none is kube-proxy's 0x4000.
const (
	sideMark      = 0x1
	blackholeMark = 0x2
	plainMark     = 0x4 // no routing rule reads it
)

// Clients take their ports from a range that holds no listener, NodePort or ephemeral port. Its size is a prime, so
// that a port which comes round again goes to another probe.
const firstClientPort, clientPorts = 11000, 18973

// A site is a world made ready for rule sets, which go on its Node1. Two sites have the same names and addresses.
type site struct {
	*world
	// These pods are on Node1. The first of each list is routed, and the second bridged.
	clientPods, serverPods []*lab.Pod

	services []*lab.Service
	probes   []probe
	taps     []tap
	flows    int
}

// A probe is one client's flow to one frontend.
type probe struct {
	name     string
	client   *lab.Host
	protocol uint8
	frontend netip.AddrPort
	// endpoint is invalid if the Service has none.
	endpoint netip.AddrPort
}

func newSite(t *testing.T, w *world) *site {
	routedClient, bridgedClient := w.Node1.AddPod(t, "routed-client"), w.Node1.AddBridgedPod(t, "bridged-client")
	routed, bridged := w.Node1.AddPod(t, "routed-server"), w.Node1.AddBridgedPod(t, "bridged-server")
	remote := w.Node2.AddPod(t, "remote-server")
	s := &site{world: w, clientPods: []*lab.Pod{routedClient, bridgedClient}, serverPods: []*lab.Pod{routed, bridged}}
	s.addMarkedRoutes(t)
	s.taps = []tap{
		newTap(t, lab.Uplink, w.Node2.Host, lab.Uplink),
		newTap(t, sideLink, w.Node2.Host, sideLink),
		newTap(t, routed.NodeLink, routed.Host, lab.Uplink),
		newTap(t, lab.PodBridge, bridged.Host, lab.Uplink),
	}
	for _, server := range []*lab.Host{routed.Host, bridged.Host, remote.Host, w.Node1.Host, nil} {
		s.addService(t, server, "cluster")
		s.addService(t, server, "local")
	}
	for _, client := range []*lab.Host{routedClient.Host, bridgedClient.Host, w.Outside, w.Node1.Host} {
		for _, service := range s.services {
			s.addProbes(client, service)
		}
	}
	t.Cleanup(func() { w.Node1.Nft(t, removeFirewall) })
	return s
}

func (s *site) addMarkedRoutes(t *testing.T) {
	const sideTable, blackholeTable = 201, 202
	end := func(node *lab.Node, nth int) netlab.End {
		addresses := sideNetwork.Nth(nth)
		return netlab.End{In: node.Namespace, Name: sideLink, Addresses: []netip.Prefix{
			netip.PrefixFrom(addresses.IPv4, sideNetwork.IPv4.Bits()),
			netip.PrefixFrom(addresses.IPv6, sideNetwork.IPv6.Bits()),
		}}
	}
	lab.Must(t, netlab.Connect(end(s.Node1, 1), end(s.Node2, 2), sideMTU))
	t.Cleanup(func() { _ = s.Node1.DeleteLink(sideLink) })

	for family, number := range map[lab.Family]int{lab.IPv4: unix.AF_INET, lab.IPv6: unix.AF_INET6} {
		lab.Must(t, s.Node1.SetRoutes(
			netlab.Route{To: s.Node2.Pods.Prefix(family), Via: sideNetwork.Nth(2).IP(family), Table: sideTable},
			netlab.Route{To: netlab.Everywhere(s.Node1.IP(family)), Table: blackholeTable}))
		for mark, table := range map[uint32]int{sideMark: sideTable, blackholeMark: blackholeTable} {
			rule := netlink.NewRule()
			rule.Family, rule.Mark, rule.Mask, rule.Table, rule.Priority = number, mark, &mark, table, 1000+table
			lab.Must(t, s.Node1.Netlink().RuleAdd(rule))
			t.Cleanup(func() { _ = s.Node1.Netlink().RuleDel(rule) })
		}
	}
}

// addService adds a Service whose one endpoint is on the server, or which has none if that is nil.
func (s *site) addService(t *testing.T, server *lab.Host, policy string) {
	service := s.Service("nothing-" + policy).WithLoadBalancer()
	if server != nil {
		service.Name = server.Name() + "-" + policy
		service.SetEndpoints(serveReports(t, server, 8100+len(s.services)))
	}
	if policy == "local" {
		// The API server might pick a port that a later Service asks for.
		service.WithExternalLocal().Spec.HealthCheckNodePort = int32(32767 - len(s.world.services) - len(s.services))
	}
	s.services = append(s.services, service)
	s.Apply(t, service)
	t.Cleanup(func() { s.Delete(t, service) })
}

func (s *site) addProbes(client *lab.Host, service *lab.Service) {
	kinds := []string{"NodePort", "LoadBalancer"}
	// The external policy has no bearing on a cluster IP, so one of each pair of Services is enough.
	if service.Spec.HealthCheckNodePort == 0 {
		kinds = append(kinds, "ClusterIP")
	}
	numbers := map[lab.Protocol]uint8{lab.TCP: unix.IPPROTO_TCP, lab.UDP: unix.IPPROTO_UDP}
	for _, family := range lab.Families {
		var endpoint netip.AddrPort
		for _, e := range service.Endpoints {
			endpoint = e.At(family, e.Port)
		}
		for _, kind := range kinds {
			frontend := s.frontends(service, family)[kind]
			for _, protocol := range lab.Protocols {
				name := fmt.Sprintf("%s to %s by %s %s %s", client.Name(), service.Name, kind, protocol, frontend)
				s.probes = append(s.probes, probe{name, client, numbers[protocol], frontend, endpoint})
			}
		}
	}
}

// load replaces the firewall, and forgets the flows of the last one.
func (s *site) load(t *testing.T, rules ruleSet) {
	s.Node1.Nft(t, removeFirewall+rules.table(s.API.Host.IPv4))
	lab.Must(t, flushConntrack(s.Node1.Host))
}

// observe runs the probes of the given indices all at once, each on a new flow.
func (s *site) observe(indices []int, timeout time.Duration) ([]observation, error) {
	var flows []*flow
	for _, i := range indices {
		p := s.probes[i]
		s.flows++
		source := p.client.At(lab.FamilyOf(p.frontend.Addr()), firstClientPort+s.flows%clientPorts)
		f, err := newFlow(p.client, tuple{p.protocol, source, p.frontend})
		if err != nil {
			return nil, err
		}
		// The flows stay open until their entries have been read.
		defer f.socket.Close()
		flows = append(flows, f)
	}
	var running sync.WaitGroup
	for _, f := range flows {
		running.Go(func() { f.run(timeout) })
	}
	running.Wait()

	left, err := s.traces()
	if err != nil {
		return nil, err
	}
	observations := make([]observation, len(flows))
	for n, f := range flows {
		observations[n] = left.observe(f, s.probes[indices[n]].endpoint)
	}
	return observations, nil
}

func (s *site) traces() (traces, error) {
	entries, err := dumpConntrack(s.Node1.Host)
	if err != nil {
		return traces{}, err
	}
	links := map[string]map[tuple]bool{}
	for _, tap := range s.taps {
		links[tap.link], err = tap.drain()
		if err != nil {
			return traces{}, err
		}
	}
	return traces{entries, links}, nil
}
