package resilience

import (
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/test/lab"
)

// addNameServers makes the cluster's DNS Service of two pods, which say that every name exists.
func (s *site) addNameServers(t *testing.T) netip.AddrPort {
	var endpoints []lab.Backend
	for i, node := range s.Nodes {
		pod := node.AddPod(t, fmt.Sprint("dns-", i))
		conn, err := pod.ListenUDP(pod.At(lab.IPv4, 53))
		lab.Must(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		go func() {
			const responseBit = 0x80
			for message := make([]byte, 512); ; {
				size, from, err := conn.ReadFromUDPAddrPort(message)
				if err != nil {
					return
				}
				message[2] |= responseBit
				_, _ = conn.WriteToUDPAddrPort(message[:size], from)
			}
		}()
		endpoints = append(endpoints, pod.Endpoint(53))
	}
	service := s.DNSService(endpoints...)
	s.Apply(t, service)
	return service.ClusterIP(lab.IPv4)
}

// lookUp asks once, from a new socket.
func lookUp(from *lab.Host, server netip.AddrPort, timeout time.Duration) error {
	conn, err := from.Dial(lab.UDP, server, timeout)
	if err != nil {
		return err
	}
	defer conn.Close()
	query, err := new(dns.Msg).SetQuestion("www.example.com.", dns.TypeA).Pack()
	if err != nil {
		return err
	}
	if _, err := conn.Write(query); err != nil {
		return err
	}
	if err := conn.SetReadDeadline(time.Now().Add(timeout)); err != nil {
		return err
	}
	_, err = conn.Conn.Read(query)
	return err
}

// atRate starts work so many times a second, whether or not the earlier ones have ended.
func atRate(t *testing.T, what string, rate int, duration time.Duration, work func(i int) error) {
	var running sync.WaitGroup
	var failed, slowest atomic.Int64
	began, total := time.Now(), rate*int(duration/time.Second)
	for i := range total {
		time.Sleep(time.Until(began.Add(time.Duration(i) * time.Second / time.Duration(rate))))
		running.Go(func() {
			started := time.Now()
			if err := work(i); err != nil && failed.Add(1) == 1 {
				t.Errorf("%s: %v", what, err)
			}
			if took := int64(time.Since(started)); took > slowest.Load() {
				slowest.Store(took)
			}
		})
	}
	running.Wait()
	t.Logf("%s: %d of %d failed, and the slowest took %s", what, failed.Load(), total, time.Duration(slowest.Load()))
}

// throttle does what a CPU limit does, without a cgroup: it stops the process for the rest of each
// 100 ms in which that has had its quota. It returns once the process runs freely again.
func throttle(p *lab.Process, quota, duration time.Duration) {
	const period = 100 * time.Millisecond
	used := func() time.Duration {
		// This is the clock that clock_getcpuclockid gives.
		var spent unix.Timespec
		_ = unix.ClockGettime(int32(^p.PID()<<3|2), &spent)
		return time.Duration(spent.Nano())
	}
	// What one period takes too much, the next ones repay.
	allowed := used()
	for range duration / period {
		end := time.Now().Add(period)
		allowed = min(allowed, used()) + quota
		for used() < allowed && time.Now().Before(end) {
			p.Thaw()
			time.Sleep(time.Millisecond)
		}
		if time.Now().Before(end) {
			p.Signal(unix.SIGSTOP)
			time.Sleep(time.Until(end))
		}
	}
	p.Thaw()
}

func TestARelayShortOfCPUShedsItsLoadAndBlamesNoOne(t *testing.T) {
	s := newSite(t, lab.Options{})
	nameServer := s.addNameServers(t)
	daemon := s.Node1.StartSluice(t, "--default-lane=relay", "--relay-max-delay=25ms")
	// Once half of a client's ports are in TIME_WAIT, each connect() searches them all, and starves the test itself.
	lab.Must(t, s.client.SetSysctls("net.ipv4.ip_local_port_range=2000 65000"))
	duration, timeout := sized(5*time.Second, 30*time.Second), sized(lab.Patience, time.Second)

	var all sync.WaitGroup
	all.Go(func() { throttle(daemon.Process, 10*time.Millisecond, duration) })
	all.Go(func() {
		atRate(t, "connections", 500, duration, func(int) error {
			_, err := s.client.Probe(lab.TCP, s.web.ClusterIP(lab.IPv4), timeout)
			return err
		})
	})
	all.Go(func() {
		atRate(t, "lookups", sized(300, 1000), duration, func(int) error {
			return lookUp(s.client.Host, nameServer, timeout)
		})
	})
	all.Wait()

	s.Node1.AwaitMetric(t, 100, "sluice_diverted_flows_total", "reason=relay-behind")
	daemon.AwaitLog(t, "work waits too long for the relay")
	if skips := s.Node1.Metrics(t).Sum("sluice_endpoint_skips_total"); skips > 0 {
		t.Errorf("healthy endpoints were skipped %v times", skips)
	}
	s.Node1.AwaitMetric(t, 1, "sluice_relay_open")
}

func TestLookupsFromNewSocketsCrowdOutNoConnection(t *testing.T) {
	s := newSite(t, lab.Options{})
	nameServer := s.addNameServers(t)
	var askers []*lab.Pod
	for i := range 16 {
		askers = append(askers, s.Node1.AddPod(t, fmt.Sprint("asker-", i)))
	}
	daemon := s.Node1.StartSluice(t, sized("--max-flows=1024", "--max-flows=0"))
	duration := sized(5*time.Second, 45*time.Second)

	var all sync.WaitGroup
	all.Go(func() {
		atRate(t, "lookups", sized(600, 3600), duration, func(i int) error {
			return lookUp(askers[i%16].Host, nameServer, lab.Patience)
		})
	})
	all.Go(func() {
		atRate(t, "connections", 20, duration, func(int) error {
			_, err := s.client.Probe(lab.TCP, s.web.ClusterIP(lab.IPv4), lab.Patience)
			return err
		})
	})
	all.Wait()
	t.Logf("the daemon has %d MiB, and the table %v flows", daemon.Memory(t)>>20,
		s.Node1.Metrics(t).Sum("sluice_map_entries", "map=flows"))

	// Neither Go nor the kernel keeps a lookup for the minute that it keeps another UDP flow.
	awaitMetricAtMost(t, s.Node1, 0, "sluice_relay_active_flows", "protocol=UDP")
	awaitMetricAtMost(t, s.Node1, 100, "sluice_map_entries", "map=flows")
}

func TestATableThatIsNearlyFullShows(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	daemon := s.Node1.StartSluice(t, "--max-flows=64")
	const warning = "the table of flows is nearly full"
	if status := s.Node1.CLI(t, "status"); strings.Contains(status.Stdout, warning) {
		t.Errorf("an empty table gives %s", status)
	}
	for i := range 10 {
		client := s.Node1.AddPod(t, fmt.Sprint("client-", i))
		client.Await(t, lab.TCP, s.web.ClusterIP(lab.IPv4))
		for range 32 {
			client.Open(t, lab.TCP, s.web.ClusterIP(lab.IPv4))
		}
	}
	daemon.AwaitLog(t, warning, "--max-flows")
	if status := s.Node1.CLI(t, "status"); !strings.Contains(status.Stdout, warning) {
		t.Errorf("a full table gives %s", status)
	}
}
