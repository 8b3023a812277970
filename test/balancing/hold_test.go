package balancing

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sluice-proxy/sluice/test/internal/each"
	"github.com/sluice-proxy/sluice/test/lab"
)

// A way is a client and a frontend.
type way struct {
	from *lab.Host
	to   netip.AddrPort
}

func (w way) String() string { return fmt.Sprint(w.from.Name(), " to ", w.to) }

// ways lists each kind of client, in both families.
func (s *site) ways(service *lab.Service) []way {
	var all []way
	for _, family := range lab.Families {
		all = append(all,
			way{s.client.Host, service.ClusterIP(family)},
			way{s.Outside, service.NodePort(s.Node1.IP(family))},
			way{s.Node1.Host, service.ClusterIP(family)},
			way{s.Node1.Host, service.NodePort(s.Node1.IP(family))},
			way{s.Node1.Host, service.NodePort(lab.Loopback.IP(family))},
		)
	}
	return all
}

// probeAll starts a connection on each way. The result waits for them, and fails unless each had the outcome.
func probeAll(t *testing.T, ways []way, want lab.Outcome) (wait func()) {
	var probes errgroup.Group
	for _, w := range ways {
		probes.Go(func() error {
			if _, err := w.from.Probe(lab.TCP, w.to, lab.Patience); lab.OutcomeOf(err) != want {
				t.Errorf("%s: %s, want %s", w, lab.OutcomeOf(err), want)
			}
			return nil
		})
	}
	return func() { _ = probes.Wait() }
}

func (s *site) awaitHeld(t *testing.T, count int) {
	t.Helper()
	s.Node1.AwaitMetric(t, float64(count), "sluice_held_connections", "namespace=default", "service=web")
}

func TestAServiceScalesFromZero(t *testing.T) {
	each.Lane(t, func(t *testing.T, lane, _ string) {
		s := newSite(t, lab.Options{})
		web := s.service("web", 0, notes{hold: "1m"}).WithNodePort().WithLane(lane)
		s.Apply(t, web)
		s.Node1.StartSluice(t)
		ways := s.ways(web)
		wait := probeAll(t, ways, lab.Answered)
		s.awaitHeld(t, len(ways))
		if got := s.Node1.CLI(t, "explain", web.ClusterIP(lab.IPv4).String()).Stdout; !strings.HasPrefix(got, "held:") {
			t.Errorf("explain says:\n%s", got)
		}
		if _, err := s.client.Probe(lab.UDP, web.ClusterIP(lab.IPv4), lab.Patience); lab.OutcomeOf(err) != lab.Refused {
			t.Errorf("a datagram was %s", lab.OutcomeOf(err))
		}
		// The clients send their SYNs again meanwhile. Linux would not do so once more for a second.
		time.Sleep(1200 * time.Millisecond)
		s.Apply(t, web.SetEndpoints(s.servers[1]))
		wait()
		s.Node1.AwaitMetric(t, float64(len(ways)), "sluice_holds_total", "result=served")
		lab.Eventually(t, "the gauge to go", func() error {
			if series := s.Node1.Metrics(t).Series("sluice_held_connections"); len(series) > 0 {
				return fmt.Errorf("there is still %v", series)
			}
			return nil
		})
	})
}

// The endpoint stays listed, as a pod does whose container restarts between two readiness probes.
func TestASingleReplicaRestarts(t *testing.T) {
	each.Lane(t, func(t *testing.T, lane, _ string) {
		s := newSite(t, lab.Options{})
		web := s.service("web", 1, notes{hold: "1m"}).WithNodePort().WithLane(lane)
		s.Apply(t, web)
		s.Node1.StartSluice(t)
		s.servers[0].Close()
		ways := s.ways(web)
		wait := probeAll(t, ways, lab.Answered)
		s.awaitHeld(t, len(ways))
		s.servers[0].Host.Serve(t, 8080)
		wait()
	})
}

func TestAReplicaIsReplacedWithoutAWord(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	web := s.service("web", 1, notes{hold: "1m"}).WithNodePort()
	s.Apply(t, web)
	// Only the change of the Service can end such an attempt in time.
	s.Node1.StartSluice(t, "--dial-timeouts=250ms,2m")
	s.servers[0].Host.Silence(t)
	wait := probeAll(t, s.ways(web), lab.Answered)
	s.Node1.AwaitMetric(t, 10, "sluice_relay_flows_total")
	s.Apply(t, web.SetEndpoints(s.servers[1]))
	wait()
}

func TestAHoldEndsInARefusal(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{NoOffloads: true})
	const limit = 1500 * time.Millisecond
	empty, closed := s.service("empty", 0, notes{hold: limit.String()}).WithNodePort(),
		s.service("closed", 1, notes{hold: limit.String()}).WithNodePort()
	s.servers[0].Close()
	s.Apply(t, empty, closed)
	daemon := s.Node1.StartSluice(t)
	ways := append(s.ways(empty), s.ways(closed)...)
	var waits errgroup.Group
	for _, w := range ways {
		waits.Go(func() error {
			began := time.Now()
			probeAll(t, []way{w}, lab.Refused)()
			if time.Since(began) < limit-100*time.Millisecond {
				return fmt.Errorf("%s was refused after only %v", w, time.Since(began))
			}
			return nil
		})
	}
	lab.Must(t, waits.Wait())
	s.Node1.AwaitMetric(t, float64(len(ways)), "sluice_holds_total", "result=failed")

	daemon.Kill()
	probeAll(t, s.ways(empty), lab.Refused)()
}

func TestHeldConnectionsOutlastTheirDaemon(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	web := s.service("web", 0, notes{hold: "1m"}).WithNodePort()
	s.Apply(t, web)
	first := s.Node1.StartSluice(t)
	ways := s.ways(web)
	wait := probeAll(t, ways, lab.Answered)
	s.awaitHeld(t, len(ways))
	s.Node1.LaunchSluice(t).AwaitLog(t, "msg=serving")
	first.Stop(t)
	s.awaitHeld(t, len(ways))
	s.Apply(t, web.SetEndpoints(s.servers[0]))
	wait()
}

func TestAFirewallStillJudgesAHeldConnection(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	web := s.service("web", 0, notes{hold: "300ms"})
	s.Apply(t, web)
	s.Node1.StartSluice(t)
	to := web.ClusterIP(lab.IPv4)
	s.Node1.Nft(t, fmt.Sprintf("table inet guard { chain in { type filter hook prerouting priority raw; ip daddr %s "+
		"drop; }; }", to.Addr()))
	if _, err := s.client.Probe(lab.TCP, to, 900*time.Millisecond); lab.OutcomeOf(err) != lab.Dropped {
		t.Errorf("a connection that the firewall drops was %s at the end of its hold", lab.OutcomeOf(err))
	}
	s.Node1.AwaitMetric(t, 1, "sluice_holds_total", "result=failed")
}

func TestEvents(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{APIServer: true})
	web := s.service("web", 0, notes{hold: "1m"})
	wrong := s.service("wrong", 2, notes{algorithm: "fastest\x1b[2J", hold: "30", slowStart: "2h", proxy: "v3"})
	s.Apply(t, append(weighted(wrong, "1.5"), web)...)
	s.Node1.StartSluice(t)
	if got := s.client.Tally(t, lab.TCP, wrong.ClusterIP(lab.IPv4), 40); len(got) != 2 {
		t.Errorf("a Service with wrong annotations was answered by %v", got)
	}
	ways := make([]way, 50)
	for i := range ways {
		ways[i] = way{s.client.Host, web.ClusterIP(lab.Families[i%2])}
	}
	wait := probeAll(t, ways, lab.Answered)
	s.awaitHeld(t, len(ways))

	for _, want := range []struct{ command, text string }{
		{"describe service web", "NeedPods"},
		{
			"get events", `sluice/lb-algorithm is "fastest\x1b[2J", not random, round-robin (rr), least-connection (lc) or source-hash`,
		},
		{"get events", `sluice/hold is "30", not a duration such as 30s, from 0s to 10m`},
		{"get events", `sluice/slow-start is "2h", not a duration such as 30s, from 0s to 60m`},
		{"get events", `sluice/proxy-protocol is "v3", not v1 or v2`},
		{"get events", `sluice/weight is "1.5", not a whole number from 0 to 65535; the default applies`},
	} {
		lab.Eventually(t, want.text, func() error {
			if got := s.API.Kubectl(t, strings.Fields(want.command)...); !strings.Contains(got, want.text) {
				return fmt.Errorf("kubectl %s says:\n%s", want.command, got)
			}
			return nil
		})
	}
	counts := s.API.Kubectl(t, "get", "events", "--field-selector=reason=NeedPods", "-o=jsonpath={.items[*].count}")
	if counts != "1" && counts != "2" {
		t.Errorf("50 held connections raised Events with the counts %q", counts)
	}
	s.Apply(t, web.SetEndpoints(s.servers[0]))
	wait()
}
