package resilience

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/test/lab"
)

func TestTwentyTakeoversLoseNothing(t *testing.T) {
	s := newSite(t, lab.Options{})
	// With hand-off, hardly a connection would be in Go to pass on.
	daemon := s.Node1.StartSluice(t, "--handoff=false")
	traffic := newLoad(t)
	for i := range 1000 {
		conn, _ := s.client.Open(t, lab.TCP, s.web.ClusterIP(lab.Families[i%2]))
		size, pause := int64(1000), time.Second+time.Duration(i)*time.Millisecond
		if i < 3 {
			size, pause = 300_000, 50*time.Millisecond
		}
		traffic.repeat(fmt.Sprint("stream ", i), pause, func(round uint64) error { return conn.Stream(round, size) })
	}
	datagrams, reply := s.client.Open(t, lab.UDP, s.web.NodePort(s.Node1.IPv6))
	traffic.repeat("a UDP flow", 10*time.Millisecond, func(uint64) error {
		lab.Expect(t, datagrams, reply)
		return nil
	})
	traffic.connectRepeatedly(s.client.Host, lab.TCP, s.web.ClusterIP(lab.IPv4))
	traffic.connectRepeatedly(s.Outside, lab.UDP, s.web.NodePort(s.Node1.IPv4))
	traffic.connectRepeatedly(s.Node1.Host, lab.TCP, s.web.NodePort(lab.Loopback.IPv6))
	for _, route := range []string{"/healthz", "/readyz"} {
		traffic.repeat(route, 20*time.Millisecond, func(uint64) error {
			if response, err := s.Node1.Get(lab.HealthURL + route); response.Status != http.StatusOK {
				return fmt.Errorf("%+v: %w", response, err)
			}
			return nil
		})
	}

	for range 20 {
		daemon = takeOver(t, daemon, "--handoff=false")
	}
	traffic.stop()
	if active := s.Node1.Metrics(t).Sum("sluice_relay_active_flows", "protocol=TCP"); active < 1000 {
		t.Errorf("the last daemon has %v connections", active)
	}
	t.Logf("%d rounds of traffic", traffic.rounds.Load())
}

func TestAFailedSuccessorLeavesTheOldDaemonServing(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	s.Node1.StartSluice(t, "--handoff=false")
	conn, reply := s.client.Open(t, lab.TCP, s.web.ClusterIP(lab.IPv4))

	// It empties the maps, since it knows no Services at all.
	failToTakeOver(t, s.Node1, "--manifests="+t.TempDir())
	s.Node1.AwaitMetric(t, 1, "sluice_takeovers_total", "result=failed")
	lab.Expect(t, conn, reply)
	s.Node1.Await(t, lab.TCP, s.web.NodePort(lab.Loopback.IPv4))
	s.Apply(t, s.web.SetEndpoints())
	s.client.AwaitOutcome(t, lab.TCP, s.web.ClusterIP(lab.IPv4), lab.Refused)
}

func TestAReplacedDaemonDoesNotComeBack(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	current := takeOver(t, s.Node1.StartSluice(t, "--instance=old"), "--instance=new")
	s.Node1.LaunchSluice(t, "--instance=old").AwaitLog(t, "a later daemon serves this node")
	if status := lab.Inspect[struct{ Daemon struct{ PID int } }](t, s.Node1, "status"); status.Daemon.PID != current.PID() {
		t.Errorf("process %d serves the node, want %d", status.Daemon.PID, current.PID())
	}
}

func TestATakeoverResizesTheFlowTable(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	daemon := s.Node1.StartSluice(t, "--max-flows=65536")
	flows := map[*lab.Conn]lab.Reply{}
	for i := range 20 {
		conn, reply := s.Node1.OpenInKernel(t, s.Outside, lab.Protocols[i%2], s.web.NodePort(s.Node1.IPv4))
		flows[conn] = reply
	}
	traffic := newLoad(t)
	traffic.connectRepeatedly(s.Outside, lab.TCP, s.web.NodePort(s.Node1.IPv6))
	for _, size := range []string{"131072", "16384"} {
		daemon = takeOver(t, daemon, "--max-flows="+size)
		for conn, reply := range flows {
			lab.Expect(t, conn, reply)
		}
	}
	traffic.stop()
	for conn := range flows {
		lab.Must(t, conn.Close())
	}
	// The sweep must find flows whose slots lie beyond the smaller table.
	lab.Within(t, 15*time.Second+lab.Patience, "the connections to leave the table", func() error {
		if entries := lab.Inspect[struct{ Maps []struct{ Entries int } }](t, s.Node1,
			"status").Maps[0].Entries; entries != 10 {
			return fmt.Errorf("it has %d flows, want only the 10 of UDP", entries)
		}
		return nil
	})
}

func TestStoppingHandsOffWhatItCanAndDrainsTheRest(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	daemon := s.Node1.StartSluice(t, "--handoff-after=1m", "--shutdown-grace-period=2s")
	young, reply := s.client.Open(t, lab.TCP, s.web.ClusterIP(lab.IPv4))
	stuck, _ := s.Node1.Open(t, lab.TCP, s.web.NodePort(lab.Loopback.IPv4))

	daemon.Stop(t)
	lab.Expect(t, young, reply)
	if _, err := stuck.Ask(); lab.OutcomeOf(err) != lab.Reset {
		t.Errorf("a connection that outlasted the grace period ended with %v, want a reset", err)
	}
}

func TestAKillAtAnyPointOfStartingIsRepaired(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	began := time.Now()
	s.Node1.StartSluice(t).Kill()
	startup := time.Since(began)
	if result := s.Node1.CLI(t, "cleanup"); result.Code != 0 {
		t.Fatal(result)
	}
	random := rand.New(rand.NewPCG(1, 1))
	killEarly := func(flags ...string) {
		daemon := s.Node1.LaunchSluice(t, flags...)
		time.Sleep(time.Duration(random.Int64N(int64(startup))))
		daemon.Kill()
	}
	for range 5 {
		killEarly()
	}
	daemon := s.Node1.StartSluice(t)
	conn, reply := s.Node1.OpenInKernel(t, s.client.Host, lab.TCP, s.web.ClusterIP(lab.IPv6))
	daemon.Kill()
	for i := range 8 {
		killEarly(fmt.Sprint("--max-flows=", 262144<<(i%2)))
		lab.Expect(t, conn, reply)
		s.client.Ask(t, lab.TCP, s.web.ClusterIP(lab.IPv4))
	}
	s.Node1.StartSluice(t)
	lab.Expect(t, conn, reply)
	s.Node1.Ask(t, lab.TCP, s.web.NodePort(lab.Loopback.IPv4))
}

func TestTheLastStateServesWhileTheAPIServerIsDown(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{APIServer: true})
	doomed := s.Service("doomed", s.servers[0])
	s.Apply(t, doomed)
	daemon := s.Node1.StartSluice(t)
	traffic := newLoad(t)
	traffic.connectRepeatedly(s.client.Host, lab.TCP, s.web.ClusterIP(lab.IPv4))

	s.API.Kill()
	s.Node1.AwaitMetric(t, 1, "sluice_source_errors")
	daemon.Stop(t)
	daemon = s.Node1.LaunchSluice(t)
	lab.Eventually(t, "the new daemon to say that it is not ready", func() error {
		if response, err := s.Node1.Get(lab.HealthURL + "/readyz"); response.Status != http.StatusServiceUnavailable {
			return fmt.Errorf("%+v: %w", response, err)
		}
		return nil
	})
	s.client.Ask(t, lab.UDP, doomed.ClusterIP(lab.IPv6))

	s.API.Restart(t)
	s.Delete(t, doomed)
	daemon.AwaitReady(t)
	s.client.AwaitOutcome(t, lab.TCP, doomed.ClusterIP(lab.IPv4), lab.Dropped)
	traffic.stop()
}

func TestAnAPIServerThatHangsKeepsASuccessorWaiting(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{APIServer: true})
	old := s.Node1.StartSluice(t)
	traffic := newLoad(t)
	// Only a daemon serves this frontend.
	traffic.connectRepeatedly(s.Node1.Host, lab.TCP, s.web.NodePort(lab.Loopback.IPv4))

	s.API.Freeze(t)
	next := s.Node1.LaunchSluice(t)
	time.Sleep(3 * time.Second)
	if status := lab.Inspect[struct{ Daemon struct{ PID int } }](t, s.Node1, "status"); status.Daemon.PID != old.PID() {
		t.Errorf("process %d serves the node, want the one that has a list, %d", status.Daemon.PID, old.PID())
	}
	s.API.Thaw()
	next.AwaitLog(t, "msg=serving")
	old.Stop(t)
	traffic.stop()
}
