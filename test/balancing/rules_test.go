package balancing

import (
	"fmt"
	"maps"
	"math"
	"net/netip"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/test/internal/each"
	"github.com/sluice-proxy/sluice/test/lab"
)

// A rule is what must become of some new flows, whoever chooses their endpoints.
type rule struct {
	name    string
	notes   notes
	weights []string
	edit    func(*lab.Service)
	// flows are opened one after another, and stay open.
	flows int
	// shares holds the flows that each server must get, give or take the slack.
	shares [4]int
	slack  int
	// oneServer replaces the shares: all flows must go to the same server.
	oneServer bool
	// needsState is true if nftables, which draws for the node's own flows unless Go helps, cannot follow the rule.
	needsState bool
	// tcpOnly is for a rule about failures, which UDP does not show.
	tcpOnly bool
}

// deadPort is one on which no server listens.
const deadPort = 9000

// A slack of about five standard deviations fails a sound run once in a million.
var rules = []rule{
	{name: "equal weights", flows: 200, shares: [4]int{50, 50, 50, 50}, slack: 32},
	{name: "weights", weights: []string{"700", "", "200", "0"}, flows: 300, shares: [4]int{210, 30, 60, 0}, slack: 40},
	{
		name: "a wrong weight is 100", weights: []string{"heavy", "0", "-1", "0"}, flows: 100,
		shares: [4]int{50, 0, 50, 0}, slack: 26,
	},
	{name: "round-robin", notes: notes{algorithm: "round-robin"}, flows: 20, shares: [4]int{5, 5, 5, 5}, needsState: true},
	{
		name: "weighted round-robin", notes: notes{algorithm: "rr"}, weights: []string{"50", "30", "20", "0"},
		flows: 30, shares: [4]int{15, 9, 6, 0}, needsState: true,
	},
	{
		name: "least-connection", notes: notes{algorithm: "lc"}, flows: 120, shares: [4]int{30, 30, 30, 30}, slack: 5,
		needsState: true,
	},
	{
		name: "weighted least-connection", notes: notes{algorithm: "least-connection"},
		weights: []string{"300", "100", "0", "0"},
		flows:   80, shares: [4]int{60, 20, 0, 0}, slack: 2, needsState: true,
	},
	{name: "source-hash", notes: notes{algorithm: "source-hash"}, flows: 20, oneServer: true},
	{
		name: "source-hash by weight", notes: notes{algorithm: "mh"}, weights: []string{"0", "0", "1", "0"}, flows: 5,
		shares: [4]int{0, 0, 5, 0},
	},
	{
		name: "affinity comes before the algorithm", notes: notes{algorithm: "rr"}, flows: 20, oneServer: true,
		edit: func(s *lab.Service) { s.WithAffinity(600) },
	},
	{
		name: "the policy comes before the algorithm", notes: notes{algorithm: "rr"}, flows: 10,
		shares: [4]int{5, 0, 5, 0}, needsState: true,
		edit: func(s *lab.Service) { s.WithInternalLocal() },
	},
	{
		name: "hints hold while one preferred endpoint works", flows: 12, shares: [4]int{0, 12, 0, 0}, tcpOnly: true,
		edit: func(s *lab.Service) { prefer(s, 0, 1); s.Endpoints[0].Port = deadPort },
	},
	{
		name: "hints spill when all preferred endpoints fail", weights: []string{"", "", "", "0"}, flows: 12,
		shares:  [4]int{0, 0, 12, 0},
		tcpOnly: true, needsState: true,
		edit: func(s *lab.Service) { prefer(s, 0, 1); s.Endpoints[0].Port, s.Endpoints[1].Port = deadPort, deadPort+1 },
	},
	{
		name: "hints pass over endpoints with no weight", weights: []string{"0", "", "0", "0"}, flows: 5,
		shares: [4]int{0, 5, 0, 0},
		edit:   func(s *lab.Service) { prefer(s, 0) },
	},
	{
		name: "source-hash moves on from a failing endpoint", notes: notes{algorithm: "sh"},
		weights: []string{"65535", "1", "1", "1"},
		flows:   12, oneServer: true, tcpOnly: true, needsState: true,
		edit: func(s *lab.Service) { s.Endpoints[0].Port = deadPort },
	},
}

// prefer hints the given endpoints for the first node's zone, and the rest for the other.
func prefer(s *lab.Service, preferred ...int) {
	for i := range s.Endpoints {
		s.Endpoints[i] = forZone(s.Endpoints[i],
			map[bool]string{true: "zone-1", false: "zone-2"}[slices.Contains(preferred, i)])
	}
}

func TestEveryChooserFollowsTheRules(t *testing.T) {
	t.Parallel()
	for _, chooser := range []struct {
		name, lane       string
		fromNode, killed bool
	}{
		{name: "Go", lane: "relay"},
		{name: "eBPF", lane: "direct"},
		{name: "eBPF with the daemon dead", lane: "relay", killed: true},
		{name: "the node with Go", lane: "relay", fromNode: true},
		{name: "the node alone", lane: "relay", fromNode: true, killed: true},
	} {
		t.Run(chooser.name, func(t *testing.T) {
			t.Parallel()
			s := newSite(t, lab.Options{})
			services := make([]*lab.Service, len(rules))
			for i, r := range rules {
				services[i] = s.service(fmt.Sprint("rule-", i), 4, r.notes)
				if r.edit != nil {
					r.edit(services[i])
				}
				s.Apply(t, weighted(services[i], r.weights...)...)
			}
			daemon, client := s.Node1.StartSluice(t, "--default-lane="+chooser.lane), s.client.Host
			if chooser.killed {
				daemon.Kill()
			}
			if chooser.fromNode {
				client = s.Node1.Host
			}
			for i, r := range rules {
				for _, protocol := range lab.Protocols {
					byTable := chooser.fromNode && (chooser.killed || protocol == lab.UDP)
					if r.tcpOnly && protocol == lab.UDP || byTable && (r.needsState || r.tcpOnly) {
						continue
					}
					for _, family := range lab.Families {
						t.Run(fmt.Sprint(r.name, " ", protocol, " ", family), func(t *testing.T) {
							r.check(t, client, protocol, services[i].ClusterIP(family))
						})
					}
				}
			}
		})
	}
}

func (r *rule) check(t *testing.T, client *lab.Host, protocol lab.Protocol, to netip.AddrPort) {
	got := openFlows(t, client, protocol, to, r.flows)
	if r.oneServer {
		if len(got) != 1 {
			t.Errorf("the flows went to %v, want one server", got)
		}
		return
	}
	for server, want := range r.shares {
		if count := got[nameOf(server)]; math.Abs(float64(count-want)) > float64(r.slack) || (want == 0) != (count == 0) {
			t.Fatalf("the flows went to %v, want %v give or take %d", got, r.shares, r.slack)
		}
	}
}

func openFlows(t *testing.T, client *lab.Host, protocol lab.Protocol, to netip.AddrPort, flows int) map[string]int {
	counts := map[string]int{}
	for range flows {
		_, reply := client.Open(t, protocol, to)
		counts[reply.Server]++
	}
	return counts
}

func TestAConnectionSpillsPastMoreDeadEndpointsThanItHasAttempts(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	web := s.service("web", 1, nil)
	for i := range 6 {
		dead := web.Endpoints[0]
		dead.Port = deadPort + i
		web.Endpoints = append(web.Endpoints, dead)
	}
	prefer(web, 1, 2, 3, 4, 5, 6)
	s.Apply(t, web)
	s.Node1.StartSluice(t)
	for _, family := range lab.Families {
		if got := openFlows(t, s.client.Host, lab.TCP, web.ClusterIP(family), 8); got["web-0"] != 8 {
			t.Errorf("the connections went to %v, want the one spare", got)
		}
	}
}

func TestAPinHoldsOnASpareOnlyIfItsClientSpilledThere(t *testing.T) {
	each.Lane(t, func(t *testing.T, _, flag string) {
		s := newSite(t, lab.Options{})
		web := s.service("web", 4, nil).WithAffinity(600)
		to, livePort := web.ClusterIP(lab.IPv4), web.Endpoints[0].Port
		s.Node1.StartSluice(t, flag)
		serve := func(preferred int) map[string]int {
			prefer(web, preferred)
			s.Apply(t, web)
			s.Settle(t)
			return s.client.Tally(t, lab.TCP, to, 10)
		}
		serve(1)
		if got := serve(3); got["web-3"] != 10 {
			t.Errorf("once the hints preferred web-3, the client went to %v", got)
		}
		web.Endpoints[0].Port = deadPort
		spilled := serve(0)
		web.Endpoints[0].Port = livePort
		if got := serve(0); len(spilled) != 1 || !maps.Equal(got, spilled) {
			t.Errorf("the client spilled to %v, and went to %v once its preferred endpoint worked", spilled, got)
		}
	})
}

func TestALocalPolicyNeverSpills(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	web := s.service("web", 2, nil).WithInternalLocal()
	prefer(web, 0)
	s.Apply(t, web)
	s.Node1.StartSluice(t)
	s.servers[0].Close()
	for range 6 {
		if _, err := s.client.Probe(lab.TCP, web.ClusterIP(lab.IPv4), lab.Patience); lab.OutcomeOf(err) != lab.Refused {
			t.Fatalf("with the one local endpoint closed, a connection was %s", lab.OutcomeOf(err))
		}
	}
}

func TestNoWeightKeepsTheFlowsUnderWay(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	web := s.service("web", 2, nil).WithLoadBalancer().WithExternalLocal()
	web.Spec.HealthCheckNodePort = 32000
	s.Apply(t, weighted(web, "1", "0")...)
	s.Node1.StartSluice(t)
	to := web.ClusterIP(lab.IPv6)
	stream, onStream := s.client.Open(t, lab.TCP, to)
	datagrams, onDatagrams := s.client.Open(t, lab.UDP, to)

	s.Apply(t, weighted(web, "0", "1")...)
	s.Settle(t)
	if got := s.client.Tally(t, lab.TCP, to, 20); got["web-1"] != 20 {
		t.Errorf("new connections went to %v", got)
	}
	lab.Expect(t, stream, onStream)
	lab.Expect(t, datagrams, onDatagrams)
	if got := endpoints(t, s.Node1, web, lab.TCP, lab.IPv6); got[0].Weight != 0 || got[0].OpenFlows != 1 ||
		got[1].Weight != 1 || len(got[0].Sets) > 0 {
		t.Errorf("sluice services says %+v", got)
	}
	// The node's one local endpoint takes no new flows, so a load balancer must send it none.
	lab.Eventually(t, "the health check to fail", func() error {
		if response, err := s.Outside.Get(fmt.Sprintf("http://%s/healthz",
			s.Node1.At(lab.IPv4, 32000))); response.Status != 503 {
			return fmt.Errorf("status %d: %w", response.Status, err)
		}
		return nil
	})
}

// With two endpoints least-connection compares both, so each new flow shows which has the lower count.
func TestCountsFollowAFlowsWholeLife(t *testing.T) {
	each.Lane(t, func(t *testing.T, lane, flag string) {
		s := newSite(t, lab.Options{})
		web := s.service("web", 2, nil)
		s.Apply(t, weighted(web, "", "0")...)
		flags := []string{flag, "--udp-idle-timeout=2s"}
		daemon, to := s.Node1.StartSluice(t, flags...), web.ClusterIP(lab.IPv4)
		var old []*lab.Conn
		for range 6 {
			conn, _ := s.client.Open(t, lab.TCP, to)
			s.Node1.AwaitCarrier(t, conn.Source(), map[string]string{"relay": "handoff", "direct": "direct"}[lane], nil)
			old = append(old, conn)
		}
		// awaitLeader waits for a run of short connections that all go to one server.
		awaitLeader := func(when, server string) {
			t.Helper()
			lab.Eventually(t, server+" to have the fewest connections "+when, func() error {
				if got := s.client.Tally(t, lab.TCP, to, 16); got[server] != 16 {
					return fmt.Errorf("short connections went to %v", got)
				}
				return nil
			})
		}

		web.Annotations[algorithm] = "least-connection"
		s.Apply(t, weighted(web)...)
		awaitLeader("once those from before the annotation count", "web-1")
		if got := openFlows(t, s.client.Host, lab.TCP, to, 3); got["web-1"] != 3 {
			t.Fatalf("against six connections on web-0, three more went to %v", got)
		}
		successor := s.Node1.LaunchSluice(t, flags...)
		successor.AwaitLog(t, "msg=serving")
		daemon.Stop(t)
		awaitLeader("after a takeover", "web-1")

		successor.Kill()
		for i, conn := range old[:5] {
			if i%2 == 0 {
				reset(t, conn)
			}
			lab.Must(t, conn.Close())
		}
		awaitLeader("after resets and closes with no daemon", "web-0")
		if got := endpoints(t, s.Node1, web, lab.TCP, lab.IPv4); got[0].OpenFlows > 2 || got[1].OpenFlows != 3 {
			t.Errorf("sluice services says %+v, want 1 and 3 open flows", got)
		}
	})
}

func reset(t *testing.T, conn *lab.Conn) {
	lingerer, ok := conn.Conn.(interface{ SetLinger(int) error })
	if !ok {
		t.Fatalf("%T has no linger", conn.Conn)
	}
	lab.Must(t, lingerer.SetLinger(0))
}

func TestSlowStartOutlastsARestart(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	const ramp = 5 * time.Second
	short, long := s.service("short", 1, notes{slowStart: ramp.String()}), s.service("long", 1, notes{slowStart: "1h"})
	direct := s.service("direct", 1, notes{slowStart: ramp.String()}).WithLane("direct")
	s.Apply(t, short, long, direct)
	daemon := s.Node1.StartSluice(t, "--default-lane=relay")
	time.Sleep(ramp)
	for _, service := range []*lab.Service{short, long, direct} {
		s.Apply(t, service.SetEndpoints(s.servers[0], s.servers[1]))
	}
	began := time.Now()
	s.Settle(t)
	for _, service := range []*lab.Service{short, direct} {
		got := s.client.Tally(t, lab.TCP, service.ClusterIP(lab.IPv4), 300)["web-1"]
		share := min(0.1+0.9*time.Since(began).Seconds()/ramp.Seconds(), 1)
		if most := 300*share/(1+share) + 45; got < 5 || float64(got) > most {
			t.Errorf("%s: the new endpoint got %d of 300 connections, want 5 to %.0f", service.Name, got, most)
		}
	}
	// Against an hour, both of these endpoints are new, and neither is held back.
	if got := s.client.Tally(t, lab.UDP, long.ClusterIP(lab.IPv6), 200)["web-1"]; got < 60 {
		t.Errorf("of two new endpoints, the newer got %d of 200 flows", got)
	}
	before := endpoints(t, s.Node1, long, lab.TCP, lab.IPv4)[1].SlowStartSeconds
	time.Sleep(ramp - time.Since(began))
	daemon.Restart(t)
	if after := endpoints(t, s.Node1, long, lab.TCP, lab.IPv4)[1].SlowStartSeconds; after >= before || after < 3000 {
		t.Errorf("%.1f s of the slow start were left before a restart, and %.1f s after it", before, after)
	}
	if got := s.client.Tally(t, lab.TCP, short.ClusterIP(lab.IPv4), 300)["web-1"]; got < 105 {
		t.Errorf("after its slow start and a restart, the endpoint got %d of 300 connections", got)
	}
}

func TestEveryNodeHashesAClientAlike(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	web := s.service("web", 4, nil).WithNodePort()
	s.Apply(t, web)
	s.Node1.StartSluice(t, "--proxy-mode=ipvs", "--ipvs-scheduler=sh", "--nodeport-addresses=all")
	s.Node2.StartSluice(t, "--lb-algorithm=source-hash", "--default-lane=direct")
	seen := map[string]bool{}
	for i := range 8 {
		client := s.AddNeighbour(t, fmt.Sprint("neighbour-", i), 20+i)
		for _, family := range lab.Families {
			first := client.Ask(t, lab.TCP, web.NodePort(s.Node1.IP(family)))
			seen[first.Server] = true
			for _, protocol := range lab.Protocols {
				if other := client.Ask(t, protocol, web.NodePort(s.Node2.IP(family))); other.Server != first.Server {
					t.Errorf("%s got %s on one node and %s on the other", client.IP(family), first.Server, other.Server)
				}
			}
			explained := s.Node2.CLI(t, "explain", web.NodePort(s.Node2.IP(family)).String(), "--from",
				client.IP(family).String()).Stdout
			want := regexp.MustCompile(`Choice: +` + regexp.QuoteMeta(first.Local.String()) + ` \(.*\): by the hash`)
			if !want.MatchString(explained) {
				t.Errorf("explain lacks %q:\n%s", want, explained)
			}
		}
	}
	if len(seen) < 3 {
		t.Errorf("16 clients all went to %v", slices.Collect(maps.Keys(seen)))
	}
}
