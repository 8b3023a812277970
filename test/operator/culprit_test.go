package operator

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/test/internal/expect"
	"github.com/sluice-proxy/sluice/test/lab"
)

// The ports of the bad pod, by what they do to a connection.
var badPorts = map[string]int{"refused": 7001, "timed-out": 7002, "unreachable": 7003, "reset": 7004, "blocked": 7005}

func (s *site) misbehave(t *testing.T) {
	s.bad.Nft(t, `table inet bad { chain in { type filter hook input priority 0;
		tcp dport 7002 drop; tcp dport 7003 reject with icmpx host-unreachable; }; }`)
	// The kernel sends one address only a few such errors a second.
	s.bad.Exec(t, "sysctl", "-qw", "net.ipv4.icmp_ratelimit=0", "net.ipv6.icmp.ratelimit=0")
	s.Node1.Nft(t, `table inet wall { chain through { type filter hook forward priority 0; tcp dport 7005 drop; }; }`)
	s.bad.Handle(t, badPorts["reset"], func(conn *net.TCPConn) {
		_, _ = conn.Read(make([]byte, 1))
		_ = conn.SetLinger(0)
	})
}

func TestEachFailureNamesItsPodsAndItsCause(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.misbehave(t)
	type trial struct {
		service *lab.Service
		cause   string
		// hidden is true if a good endpoint stands by.
		hidden bool
	}
	var trials []trial
	for cause, port := range badPorts {
		for _, lane := range lanes {
			trials = append(trials, trial{s.Service(cause+"-"+lane, s.bad.Endpoint(port)).WithLane(lane), cause, false})
			if cause != "reset" {
				retried := s.Service("hidden-"+cause+"-"+lane, s.bad.Endpoint(port), s.server).WithLane(lane)
				retried.Annotations["sluice/lb-algorithm"] = "round-robin"
				trials = append(trials, trial{retried, cause, true})
			}
		}
	}
	for _, trial := range trials {
		s.Apply(t, trial.service)
	}
	s.Node1.StartSluice(t)
	var clients sync.WaitGroup
	for _, trial := range trials {
		for _, family := range lab.Families {
			clients.Go(func() {
				if !trial.hidden {
					_, _ = s.client.Probe(lab.TCP, trial.service.ClusterIP(family), 2*time.Second)
					return
				}
				for range 2 {
					if _, err := s.client.Probe(lab.TCP, trial.service.ClusterIP(family), lab.Patience); err != nil {
						t.Errorf("%s over %s: %v", trial.service.Name, family, err)
					}
				}
			})
		}
	}
	clients.Wait()
	lab.Eventually(t, "every failure to be listed", func() (err error) {
		all := failures(t, s.Node1)
		for _, trial := range trials {
			for _, family := range lab.Families {
				want := event{
					Service: "default/" + trial.service.Name + ":tcp", Protocol: "TCP", ClientPod: "default/client",
					ClientNode: "node1",
					Endpoint:   s.bad.At(family, badPorts[trial.cause]).String(), EndpointPod: "default/bad",
					EndpointNode: "node2", Cause: trial.cause,
				}
				if !slices.ContainsFunc(all, func(e event) bool {
					wasHidden := e.Reason == "dial-failed"
					e.Client, e.Reason = "", ""
					return e == want && wasHidden == trial.hidden
				}) {
					err = errors.Join(err, fmt.Errorf("no %+v with hidden=%t", want, trial.hidden))
				}
			}
		}
		return err
	})
	for cause := range badPorts {
		// Each lane has failed the client once in each family. A firewall's verdict is no failure.
		want := map[bool]float64{false: 4, true: 0}[cause == "blocked"]
		if got := s.Node1.Metrics(t).Sum("sluice_failed_flows_total", "cause="+cause); got != want {
			t.Errorf("%v flows are counted as failed with %s, want %v", got, cause, want)
		}
	}
	expect.Output(t, s.Node1.CLI(t, "flows", "--failed", "--pod=bad", "--service=reset-direct"), 0,
		"(default/client)", "(default/bad on node2)", "reset after accepting")
	if got := failures(t, s.Node1, "--pod=default/good"); len(got) > 0 {
		t.Errorf("the good pod is blamed: %+v", got)
	}
}

func TestTheNodesOwnClientsAndUDPAreReportedToo(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	dead := s.Service("dead", s.bad.Endpoint(7001)).WithNodePort()
	s.Apply(t, dead)
	s.Node1.StartSluice(t)
	for name, try := range map[string]struct {
		from     *lab.Host
		protocol lab.Protocol
		to       netip.AddrPort
	}{
		"node":      {s.Node1.Host, lab.TCP, dead.ClusterIP(lab.IPv6)},
		"localhost": {s.Node1.Host, lab.TCP, dead.NodePort(lab.Loopback.IPv4)},
		"UDP":       {s.client.Host, lab.UDP, dead.ClusterIP(lab.IPv4)},
	} {
		try.from.AwaitOutcome(t, try.protocol, try.to, lab.Refused)
		got := failures(t, s.Node1, "--address="+try.to.Addr().String(), "--protocol="+string(try.protocol))
		if len(got) == 0 || got[0].Cause != "refused" || got[0].EndpointPod != "default/bad" ||
			got[0].ClientNode != "node1" {
			t.Errorf("%s: got %+v, want a refusal by default/bad", name, got)
		}
	}

	s.Apply(t, dead.SetEndpoints(s.server))
	s.client.Await(t, lab.TCP, dead.ClusterIP(lab.IPv4))
	if got := failures(t, s.Node1, "--pod=default/bad"); len(got) < 3 {
		t.Errorf("after the pod has left the Service, only %+v has its name", got)
	}
}

// The alert needs the gauge to stay up, although the endpoint is avoided only in spells and is seldom tried.
func TestAFailingEndpointShowsAtOneConnectionInTwoSeconds(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	var services []*lab.Service
	for _, lane := range lanes {
		service := s.Service(lane, s.server, s.bad.Endpoint(8080)).WithLane(lane)
		service.Annotations["sluice/lb-algorithm"] = "round-robin"
		services = append(services, service)
		s.Apply(t, service)
	}
	s.Node1.StartSluice(t)
	const mostRounds, steadyRounds = 30, 5
	steady := 0
	for round := 0; round < mostRounds && steady < steadyRounds; round++ {
		for _, service := range services {
			s.client.Ask(t, lab.TCP, service.ClusterIP(lab.IPv4))
		}
		time.Sleep(2 * time.Second)
		if got := s.Node1.Metrics(t).Sum("sluice_failing_endpoints"); int(got) == len(services) {
			steady++
		} else if steady > 0 {
			t.Fatalf("the gauge fell back to %v", got)
		}
	}
	if steady < steadyRounds {
		t.Errorf("the endpoint counted as failing on both lanes in %d of %d rounds", steady, mostRounds)
	}
}

func TestToolsSayWhichEndpointsFailSinceWhenAndWhy(t *testing.T) {
	t.Parallel()
	for _, lane := range lanes {
		t.Run(lane, func(t *testing.T) {
			t.Parallel()
			s := newSite(t)
			web := s.Service("web", s.server, s.bad.Endpoint(8080)).WithLane(lane)
			s.Apply(t, web)
			s.Node1.StartSluice(t)
			to := web.ClusterIP(lab.IPv4)
			lab.Eventually(t, "the bad pod to be avoided", func() error {
				s.client.Tally(t, lab.TCP, to, 8)
				if text := s.Node1.CLI(t, "services", "web").Stdout; !regexp.MustCompile(
					`default/bad on node2.*avoided by 1 client: refused, \d+ failures in a row since [\d.]+m?s ago`).MatchString(text) {
					return errors.New(text)
				}
				return nil
			})
			if got := s.Node1.Metrics(t).Sum("sluice_failing_endpoints"); got != 1 {
				t.Errorf("%v endpoints are counted as failing, want 1", got)
			}
			explain := func() lab.Result { return s.Node1.CLI(t, "explain", "default/web", "--from=default/client") }
			expect.Output(t, explain(), 0, "(default/client on node1)", "Failing:", "(default/bad on node2)")

			s.server.StopListening()
			s.client.AwaitOutcome(t, lab.TCP, to, lab.Refused)
			expect.Output(t, explain(), 2, "every endpoint is failing")

			s.bad.Serve(t, 8080)
			s.client.Await(t, lab.TCP, to, "bad")
			if result := explain(); result.Code != 0 || strings.Contains(result.Stdout, "bad on node2) is") {
				t.Errorf("after the pod has answered: %s", result)
			}
		})
	}
}

func TestToolsTakeNames(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	web, other := s.Service("web", s.server), s.Service("other", s.bad.Serve(t, 8080))
	other.Namespace = "shop"
	other.Spec.Ports[1].Port = 53
	s.Apply(t, web, other)
	daemon := s.Node1.StartSluice(t)
	s.client.Open(t, lab.TCP, web.ClusterIP(lab.IPv6))
	s.Node1.Open(t, lab.TCP, other.ClusterIP(lab.IPv4))
	for command, want := range map[string][2]string{
		"services shop/":                     {"shop/other", "default/web"},
		"services --pod=good":                {"default/web", "shop/other"},
		"services " + s.bad.IPv6.String():    {"shop/other", "default/web"},
		"flows --service=shop/":              {"(on node1)", "default/web"},
		"flows --pod=default/client":         {"(default/good on node1)", "shop/other"},
		"explain shop/other:53":              {"UDP from", "TCP"},
		"explain shop/other:tcp --from=good": {"(default/good on node1) by " + s.good.NodeLink, "UDP"},
	} {
		result := s.Node1.CLI(t, strings.Fields(command)...)
		expect.Output(t, result, 0, want[0])
		if strings.Contains(result.Stdout, want[1]) {
			t.Errorf("%s mentions %q: %s", command, want[1], result)
		}
	}
	expect.Output(t, s.Node1.CLI(t, "explain", "shop/other"), 1, "several ports", "udp 53/UDP")
	expect.Output(t, s.Node1.CLI(t, "explain", "web:80", "--from=default/bad"), 1, "on this node")
	daemon.Kill()
	expect.Output(t, s.Node1.CLI(t, "flows", "--pod=client"), 1, "only the daemon knows pods by name")
	expect.Output(t, s.Node1.CLI(t, "explain", "web:80"), 0, "default/web")
}
