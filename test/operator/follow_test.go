package operator

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/sluice-proxy/sluice/test/lab"
)

// follow returns once the tool has printed a first line, for the Service "empty".
func (s *site) follow(t *testing.T, empty *lab.Service, flags ...string) *lab.Process {
	tool := spawnTool(t, s.Node1, append([]string{"flows", "--follow"}, flags...)...)
	s.awaitFirstLine(t, tool, empty)
	return tool
}

func (s *site) awaitFirstLine(t *testing.T, tool *lab.Process, empty *lab.Service) {
	lab.Eventually(t, "the first line", func() error {
		_, _ = s.client.Probe(lab.TCP, empty.ClusterIP(lab.IPv4), lab.Brief)
		if tool.Log() == "" {
			return errors.New("nothing is printed")
		}
		return nil
	})
}

// awaitEvents returns those of one Service, once there are so many.
func awaitEvents(t *testing.T, read func() string, service string, count int) (events []event) {
	t.Helper()
	lab.Eventually(t, fmt.Sprint(count, " lines for ", service), func() error {
		events = slices.DeleteFunc(parseEvents(t, read()), func(e event) bool {
			return !strings.HasPrefix(e.Service, "default/"+service+":")
		})
		if len(events) < count {
			return fmt.Errorf("there are %d", len(events))
		}
		return nil
	})
	if len(events) > count {
		t.Fatalf("got %d lines for %s, want %d: %+v", len(events), service, count, events)
	}
	return events
}

func TestFollowHasALineForEachEnd(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	empty, services := s.Service("empty"), map[string]*lab.Service{}
	for _, name := range []string{"relay", "direct", "localhost", "datagrams", "aborted"} {
		services[name] = s.Service(name, s.server).WithNodePort()
	}
	s.Apply(t, empty, services["relay"], services["direct"].WithLane("direct"), services["localhost"],
		services["datagrams"], services["aborted"])
	s.Node1.StartSluice(t, "--udp-idle-timeout=500ms")
	all, sampled, failed := s.follow(t, empty), s.follow(t, empty, "--sample=4", "--pod=client"),
		s.follow(t, empty, "--failed")
	for _, lane := range lanes {
		s.client.Tally(t, lab.TCP, services[lane].ClusterIP(lab.IPv6), 8)
		for _, e := range awaitEvents(t, all.Log, lane, 8) {
			if e.Event != "end" || e.End != "closed" || e.ClientPod != "default/client" ||
				e.EndpointPod != "default/good" ||
				e.HandshakeSeconds <= 0 || e.BytesIn == 0 || (e.Carrier == "direct") != (lane == "direct") {
				t.Errorf("%s: got %+v", lane, e)
			}
		}
		if e := awaitEvents(t, sampled.Log, lane, 2)[0]; e.Sample != 4 {
			t.Errorf("a sampled line is %+v", e)
		}
	}
	s.Node1.Ask(t, lab.TCP, services["localhost"].NodePort(lab.Loopback.IPv4))
	s.client.Ask(t, lab.UDP, services["datagrams"].ClusterIP(lab.IPv4))
	conn, _ := s.Node1.OpenInKernel(t, s.client.Host, lab.TCP, services["aborted"].ClusterIP(lab.IPv4))
	lab.Must(t, errors.Join(conn.Conn.(*net.TCPConn).SetLinger(0), conn.Close()))
	for service, end := range map[string]string{"localhost": "closed", "datagrams": "expired", "aborted": "client-reset"} {
		if e := awaitEvents(t, all.Log, service, 1)[0]; e.End != end || e.EndpointPod != "default/good" {
			t.Errorf("got %+v, want the end %s", e, end)
		}
	}
	for _, e := range parseEvents(t, failed.Log()) {
		if e.Event != "failure" || e.Reason != "no-endpoints" {
			t.Errorf("--failed printed %+v", e)
		}
	}
	all.Stop(t)
}

func TestASlowReaderLosesCountedEventsAndHoldsUpNothing(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	empty, flooded := s.Service("empty"), s.Service("flooded")
	s.Apply(t, empty, flooded)
	s.Node1.StartSluice(t)
	tool := s.follow(t, empty)
	tool.Freeze(t)
	const refusals = 3000
	for range refusals {
		if _, err := s.client.Probe(lab.TCP, flooded.ClusterIP(lab.IPv4), lab.Patience); lab.OutcomeOf(err) != lab.Refused {
			t.Fatalf("got %v, want a refusal", err)
		}
	}
	tool.Thaw()
	counted := int(s.Node1.Metrics(t).Sum("sluice_refused_packets_total"))
	lab.Eventually(t, "every refusal to be printed or counted", func() error {
		printed, lost := 0, 0
		for _, e := range parseEvents(t, tool.Log()) {
			lost += e.Lost
			if e.Service == "default/flooded:tcp" {
				printed++
			}
		}
		// A few of the first Service's may be among the lost.
		if lost == 0 || printed+lost < refusals || printed+lost > counted {
			return fmt.Errorf("%d are printed and %d lost, of %d", printed, lost, refusals)
		}
		return nil
	})
}

func TestFlowsThatEndWhileAPipeIsFullAreStillLogged(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	empty, web := s.Service("empty"), s.Service("web", s.server)
	s.Apply(t, empty, web)
	s.Node1.StartSluice(t)
	// The reader takes one line, and the rest only once the file exists.
	const script = `"$0" flows --follow --state-dir="$1" --bpffs="$2" |
		{ read -r line; echo "$line"; for _ in $(seq 600); do [ -e "$3" ] || sleep 0.1; done; cat; }`
	release := filepath.Join(s.Dir, "release")
	tool := s.Node1.Spawn(t, "sh", "-c", script, lab.Binary(t), s.Node1.StateDir, s.Node1.BPFFS, release)
	s.awaitFirstLine(t, tool, empty)
	for range 1000 {
		_, _ = s.client.Probe(lab.TCP, empty.ClusterIP(lab.IPv4), lab.Patience)
	}
	time.Sleep(6 * time.Second) // eBPF logs ends for 5 s after a reader last asked it to
	s.client.Ask(t, lab.TCP, web.ClusterIP(lab.IPv4))
	lab.Eventually(t, "the flow to end", func() error {
		flows := s.Node1.Flows(t, "--service=web")
		if slices.ContainsFunc(flows, func(f lab.Flow) bool { return f.State != "closed" }) {
			return fmt.Errorf("there are %v", flows)
		}
		return nil
	})
	s.WriteFile(t, "release", "")
	awaitEvents(t, tool.Log, "web", 1)
}

func TestTheFlowLogHasEachFlowOnceAcrossATakeover(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	web, other := s.Service("web", s.server), s.Service("other", s.server)
	s.Apply(t, web, other)
	path := filepath.Join(s.Dir, "logs", "flows.json")
	read := func() string {
		text, err := os.ReadFile(path)
		lab.Must(t, err)
		return string(text)
	}
	flags := []string{"--flow-log=" + path, "--flow-log-filter=service=web,protocol=tcp"}
	first := s.Node1.StartSluice(t, flags...)
	lab.Eventually(t, "the log to begin", func() error {
		s.client.Ask(t, lab.TCP, web.ClusterIP(lab.IPv4))
		if read() == "" {
			return errors.New("it is empty")
		}
		return nil
	})
	s.client.Ask(t, lab.TCP, other.ClusterIP(lab.IPv4))
	second := s.Node1.LaunchSluice(t, flags...)
	// A busy node may take this long to load the programs, and eBPF logs ends for only 5 s after a reader last asked it to.
	first.AwaitLog(t, "Handing the node")
	second.Freeze(t)
	defer time.AfterFunc(6*time.Second, second.Thaw).Stop()
	var sources []string
	lab.Eventually(t, "the takeover", func() error {
		over := strings.Contains(first.Log(), "a later daemon serves")
		sources = append(sources, s.client.Ask(t, lab.TCP, web.ClusterIP(lab.IPv6)).Source.String())
		if !over {
			return errors.New("the first daemon still serves")
		}
		return nil
	})
	lab.Eventually(t, "each flow to be logged once", func() error {
		var logged []string
		for _, e := range parseEvents(t, read()) {
			if e.Service != "default/web:tcp" || e.Node != "node1" {
				t.Fatalf("the log has %+v", e)
			}
			if strings.HasPrefix(e.Client, "[") {
				logged = append(logged, e.Client)
			}
		}
		if diff := cmp.Diff(slices.Sorted(slices.Values(sources)), slices.Sorted(slices.Values(logged))); diff != "" {
			return errors.New(diff)
		}
		return nil
	})
}
