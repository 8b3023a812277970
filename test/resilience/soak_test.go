package resilience

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/test/lab"
)

var (
	soakTime = flag.Duration("soak", 10*time.Second, "how long the soak test runs")
	soakSeed = flag.Uint64("seed", 1, "its seed")
	soakHeld = flag.Int("held", 2000, "how many connections it holds open throughout")
)

type soak struct {
	*site
	daemon *lab.Sluice
	random *rand.Rand
	// kills is odd while a daemon is being killed. A connection that was still in
	// Go then is reset, and a datagram lost.
	kills, excused atomic.Int64
	counts         map[string]int
}

// usage is what must be back where it began.
type usage struct{ descriptors, goroutines, heapMiB, entries float64 }

func (s *soak) usage(t *testing.T) usage {
	metrics := s.Node1.Metrics(t)
	return usage{
		descriptors: metrics.Sum("process_open_fds"), goroutines: metrics.Sum("go_goroutines"),
		heapMiB: metrics.Sum("go_memstats_heap_inuse_bytes") / (1 << 20), entries: metrics.Sum("sluice_map_entries"),
	}
}

// mostVisitors keeps within the addresses that the lab has for pods.
const mostVisitors = 150

// soakFlags make room for the held connections, and let UDP flows expire soon after the run.
var soakFlags = []string{"--max-flows=262144", "--udp-idle-timeout=5s"}

func TestSoak(t *testing.T) {
	s := &soak{site: newSite(t, lab.Options{}), random: rand.New(rand.NewPCG(*soakSeed, 0)), counts: map[string]int{}}
	s.Node1.AddBridgedPod(t, "resident")
	s.daemon = s.Node1.StartSluice(t, soakFlags...)
	s.Node1.SpreadOverCPUs(t)
	before := s.usage(t)
	holders := s.hold(t, *soakHeld)
	awaitMetricAtMost(t, s.Node1, 0, "sluice_relay_active_flows", "protocol=TCP")
	traffic := s.startTraffic(t)

	// The last daemon has a quarter of the run to itself, so that a leak has time to show.
	for began := time.Now(); time.Since(began) < *soakTime && !t.Failed(); time.Sleep(300 * time.Millisecond) {
		s.disturb(t, time.Since(began) < *soakTime*3/4)
	}
	traffic.stop()
	s.Apply(t, s.web.SetEndpoints(s.servers[0], s.servers[1]))
	for _, release := range holders {
		release()
	}

	var after usage
	lab.Within(t, time.Minute+lab.Patience, "the daemon to be back where it began", func() error {
		if after = s.usage(t); after.descriptors > before.descriptors+2 || after.goroutines > before.goroutines+4 ||
			after.heapMiB > before.heapMiB+24 || after.entries != before.entries {
			return fmt.Errorf("it began with %+v and has %+v, with flows %.1000s", before, after,
				fmt.Sprint(s.Node1.Flows(t)))
		}
		return nil
	})
	t.Logf("%s with %d connections held: %d exchanges checked, %d cut by a kill; %v", *soakTime, *soakHeld,
		traffic.rounds.Load(), s.excused.Load(), s.counts)
	t.Logf("before %+v, after %+v", before, after)
}

func (s *soak) disturb(t *testing.T, mayReplace bool) {
	switch roll := s.random.IntN(20); {
	case roll == 0 && mayReplace:
		s.counts["kills"]++
		s.kills.Add(1)
		s.daemon.Kill()
		s.kills.Add(1)
		s.daemon = s.Node1.StartSluice(t, soakFlags...)
	case roll <= 2 && mayReplace:
		s.counts["takeovers"]++
		s.daemon = takeOver(t, s.daemon, soakFlags...)
	case roll == 3:
		// Some freezes outlast the heartbeat, and some do not.
		s.counts["freezes"]++
		s.daemon.Freeze(t)
		time.Sleep(time.Duration(s.random.IntN(1500)) * time.Millisecond)
		s.daemon.Thaw()
	case roll <= 6 && s.counts["links"] < mostVisitors:
		s.counts["links"]++
		lab.Must(t, lab.Run(os.Stderr, func(t lab.TB) {
			pod := s.Node1.AddPodWith(t, "visitor", lab.PodOptions{
				Wiring: lab.Wiring(s.counts["links"] % 3), Unlisted: true,
			})
			pod.Await(t, lab.UDP, s.web.ClusterIP(lab.IPv4))
		}))
	default:
		s.counts["endpoint changes"]++
		leaving := s.random.IntN(2)
		s.Apply(t, s.web.SetEndpoints(s.servers[1-leaving],
			s.servers[leaving].Endpoint().Terminating()).WithLane([]string{"relay", "relay", "direct"}[roll%3]))
	}
}

func (s *soak) startTraffic(t *testing.T) *load {
	traffic := newLoad(t)
	for i, client := range []*lab.Host{s.client.Host, s.Outside, s.Node1.Host, s.client.Host} {
		for _, protocol := range lab.Protocols {
			random := rand.New(rand.NewPCG(*soakSeed, uint64(i)))
			traffic.repeat(fmt.Sprintf("%s from %s", protocol, client.Name()), 10*time.Millisecond,
				func(round uint64) error {
					kills := s.kills.Load()
					err := s.exchange(t, client, protocol, random, round)
					outcome := lab.OutcomeOf(err)
					if (kills%2 == 1 || s.kills.Load() != kills) &&
						(outcome == lab.Reset || outcome == lab.Refused || protocol == lab.UDP && outcome == lab.Dropped) {
						s.excused.Add(1)
						return nil
					}
					return err
				})
		}
	}
	return traffic
}

func (s *soak) exchange(t *testing.T, client *lab.Host, protocol lab.Protocol, random *rand.Rand, round uint64) error {
	family := lab.Families[random.IntN(2)]
	to := s.web.ClusterIP(family)
	if random.IntN(2) == 0 {
		to = s.web.NodePort(s.Node1.IP(family))
	}
	conn, err := client.Dial(protocol, to, lab.Patience/3)
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = conn.Ask()
	for i := random.IntN(8); i > 0 && err == nil; i-- {
		time.Sleep(time.Duration(random.IntN(10)) * time.Millisecond)
		if protocol == lab.TCP {
			err = conn.Stream(round, 1+random.Int64N(200_000))
		} else {
			_, err = conn.Ask()
		}
	}
	if protocol == lab.TCP && lab.OutcomeOf(err) == lab.Dropped {
		return fmt.Errorf("%w, at %s\n%s", err, time.Now().Format(time.TimeOnly), s.describeStall(t, client, conn))
	}
	return err
}

// describeStall says what the client, the endpoints and the node know of a connection, since a stall is too rare to
// reproduce at will.
func (s *soak) describeStall(t *testing.T, client *lab.Host, conn *lab.Conn) string {
	port := strconv.Itoa(int(conn.Source().Port()))
	text := client.TryExec(t, nil, "ss", "-Htino", "sport", "=", port).Stdout
	for _, server := range s.servers {
		text += server.Host.Name() + ":\n" + server.Host.TryExec(t, nil, "ss", "-Htino", "state", "established").Stdout
	}
	return text + s.Node1.CLI(t, "flows", "--service=web", "--port="+port).Stdout +
		s.Node1.TryExec(t, nil, "conntrack", "--dump", "--proto=tcp", "--sport="+port).Stdout
}

// hold opens connections in further processes, since one may have only so many
// descriptors. Each function that it returns checks some of them and ends them.
func (s *soak) hold(t *testing.T, connections int) (holders []func()) {
	share := min(spareDescriptors(t), 20_000)
	self, err := os.Executable()
	lab.Must(t, err)
	spawn := func(host *lab.Host, role string) (*lab.Process, func()) {
		command := exec.Command(self)
		command.Env = append(os.Environ(), holderRole+"="+role)
		input, err := command.StdinPipe()
		lab.Must(t, err)
		process := host.SpawnCommand(t, command)
		return process, func() { _ = input.Close() }
	}
	for i := 0; connections > 0; i, connections = i+1, connections-share {
		client, server := s.Node1.AddPod(t, fmt.Sprint("holder-", i)), s.Node2.AddPod(t, fmt.Sprint("held-", i))
		service := s.Service(server.Name(), server.Endpoint(holderPort))
		s.Apply(t, service)
		listening, _ := spawn(server.Host, "serve")
		listening.AwaitLog(t, "ready")
		lab.Eventually(t, "the Service", func() error {
			_, err := client.Probe(lab.TCP, service.ClusterIP(lab.IPv4), lab.Brief)
			return err
		})
		holder, release := spawn(client.Host,
			service.ClusterIP(lab.Families[i%2]).String()+" "+strconv.Itoa(min(connections, share)))
		holder.AwaitLog(t, "ready")
		holders = append(holders, func() {
			release()
			if holder.AwaitExit(t) != 0 {
				t.Errorf("held connections failed: %s", holder.Log())
			}
			s.Delete(t, service)
			client.Remove(t)
		})
	}
	return holders
}
