package resilience

import (
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/test/lab"
)

func (s *site) laneOf(t *testing.T, service *lab.Service) string {
	type report struct {
		Ports []struct{ Protocol, Family, Lane, LaneReason string }
	}
	for _, port := range lab.Inspect[report](t, s.Node1, "services", "default/"+service.Name).Ports {
		if port.Protocol == string(lab.TCP) && port.Family == string(lab.IPv4) {
			return port.Lane + " " + port.LaneReason
		}
	}
	return ""
}

func (s *site) awaitLane(t *testing.T, service *lab.Service, lane, verdict string) {
	t.Helper()
	lab.Eventually(t, "the lane "+lane, func() error {
		to := service.ClusterIP(lab.IPv4).String()
		explained := lab.Inspect[struct{ Verdict, Reason string }](t, s.Node1, "explain", to,
			"--from="+s.client.IPv4.String())
		if got := s.laneOf(t, service); got != lane || explained.Verdict+" "+explained.Reason != verdict {
			return fmt.Errorf("services says %q, and explain %+v", got, explained)
		}
		return nil
	})
}

func TestABusyServiceGoesDirectAndComesBack(t *testing.T) {
	s := newSite(t, lab.Options{})
	quiet, insistent := s.Service("quiet", s.servers[0]), s.Service("insistent", s.servers[0]).WithLane("relay")
	s.Apply(t, quiet, insistent)
	daemon := s.Node1.StartSluice(t)
	busy := func() float64 { return s.Node1.Metrics(t).Sum("sluice_diverted_flows_total", "reason=busy") }

	s.client.Tally(t, lab.TCP, insistent.ClusterIP(lab.IPv4), 500)
	for range 80 {
		s.client.Ask(t, lab.TCP, s.web.ClusterIP(lab.IPv4))
		time.Sleep(time.Second / 60)
	}
	if flows := busy(); flows > 0 {
		t.Fatalf("%v flows went direct, at a few dozen a second or with the annotation relay", flows)
	}

	traffic := newLoad(t)
	for range 8 {
		traffic.connectRepeatedly(s.client.Host, lab.TCP, s.web.ClusterIP(lab.IPv4))
	}
	s.awaitLane(t, s.web, "direct busy", "direct busy")
	s.awaitLane(t, quiet, "relay default", "relay ")
	s.Node1.AwaitMetric(t, 500, "sluice_diverted_flows_total", "reason=busy")
	// No connection fails when an endpoint stops accepting them.
	s.servers[1].Host.Nft(t,
		"table ip closed { chain input { type filter hook input priority 0; tcp flags == syn reject with tcp "+
			"reset; }; }")
	s.Node1.AwaitMetric(t, 1, "sluice_dial_retries_total", "lane=direct")
	traffic.stop()
	s.awaitLane(t, s.web, "relay default", "relay ")
	daemon.Kill()
	s.awaitLane(t, s.web, "direct relay-closed", "direct relay-closed")
}

// The client sends its SYN again after a second. If it never has to, failover took less than that.
func TestFailoverDoesNotWaitForTheClientToTryAgain(t *testing.T) {
	for _, lane := range []string{"relay", "direct"} {
		for name, kill := range map[string]func(*testing.T, *lab.Server){
			"closed": func(_ *testing.T, s *lab.Server) { s.Close() },
			"silent": func(t *testing.T, s *lab.Server) { s.Host.Silence(t) },
		} {
			t.Run(lane+"/"+name, func(t *testing.T) {
				t.Parallel()
				s := newSite(t, lab.Options{})
				s.Node1.StartSluice(t, "--default-lane="+lane)
				kill(t, s.servers[1])
				for _, family := range lab.Families {
					s.expectQuickFailover(t, s.client.Host, s.web.ClusterIP(family), lane)
					s.expectQuickFailover(t, s.Outside, s.web.NodePort(s.Node1.IP(family)), lane)
					s.expectQuickFailover(t, s.Node1.Host, s.web.ClusterIP(family), lane)
				}
				if relayed := s.Node1.Metrics(t).Sum("sluice_relay_bytes_total"); (relayed > 0) != (lane == "relay") {
					t.Errorf("Go copied %v bytes", relayed)
				}
			})
		}
	}
}

func (s *site) expectQuickFailover(t *testing.T, from *lab.Host, to netip.AddrPort, lane string) {
	t.Helper()
	retries := func() float64 { return s.Node1.Metrics(t).Sum("sluice_dial_retries_total", "lane="+lane) }
	lab.Eventually(t, fmt.Sprintf("a quick failover from %s to %s", from.Name(), to), func() error {
		before, resent := retries(), from.TCPCounter(t, "TCPSynRetrans")
		began := time.Now()
		from.Ask(t, lab.TCP, to)
		took := time.Since(began)
		switch {
		case retries() == before:
			return errors.New("the connection did not meet the dead endpoint")
		case from.TCPCounter(t, "TCPSynRetrans") > resent:
			return errors.New("the client had to send its SYN again")
		}
		t.Logf("%s to %s took %s", from.Name(), to, took)
		return nil
	})
}
