package resilience

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/test/lab"
)

var fullSize = flag.Bool("full-size", false, "run the tests of load at sizes that take minutes, and need a quiet machine")

func sized[T any](usual, full T) T {
	if *fullSize {
		return full
	}
	return usual
}

// spareDescriptors is how many connections a process of the tests can hold.
func spareDescriptors(t *testing.T) int {
	var limit unix.Rlimit
	lab.Must(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	return int(min(limit.Cur, 1<<20)) - 1000
}

// inParallel does the work so many times, a few at once.
func inParallel(t *testing.T, times int, work func(i int) error) {
	t.Helper()
	var group errgroup.Group
	group.SetLimit(8)
	var failed atomic.Bool
	for i := 0; i < times && !failed.Load(); i++ {
		group.Go(func() error {
			if err := work(i); err != nil {
				failed.Store(true)
				return fmt.Errorf("number %d of %d: %w", i, times, err)
			}
			return nil
		})
	}
	lab.Must(t, group.Wait())
}

// Without timestamps, an endpoint in TIME_WAIT accepts a port again only from a client whose sequence numbers rise.
func TestManyConnectionsWithoutTimestamps(t *testing.T) {
	s := newSite(t, lab.Options{})
	server := s.Node2.AddPod(t, "old")
	lab.Must(t, server.SetSysctls("net.ipv4.tcp_timestamps=0"))
	lab.Must(t, s.client.SetSysctls("net.ipv4.ip_local_port_range=40000 40999"))
	service := s.Service("old", server.Handle(t, 8080, func(conn *net.TCPConn) { _, _ = io.WriteString(conn, "bye") }))
	s.Apply(t, service)
	s.Node1.StartSluice(t, "--default-lane=relay")
	inParallel(t, sized(4500, 20_000), func(int) error {
		conn, err := s.client.Dial(lab.TCP, service.ClusterIP(lab.IPv4), lab.Patience)
		if err != nil {
			return err
		}
		defer conn.Close()
		if said, err := io.ReadAll(conn); string(said) != "bye" || err != nil {
			return fmt.Errorf("it read %q: %w", said, err)
		}
		return nil
	})
}

// Each flow is masqueraded, and so needs a port of the node for as long as conntrack remembers it.
func TestManyClientsOfANodePort(t *testing.T) {
	s := newSite(t, lab.Options{})
	service := s.Service("one", s.servers[1]).WithNodePort()
	s.Apply(t, service)
	s.Node1.StartSluice(t)
	// Under any masquerade, two CPUs can draw the same port at once, and conntrack then drops one of the packets. TCP
	// sends it again and UDP does not, so UDP flows start one at a time.
	var starting sync.Mutex
	// The kernel's search for a free port gives up when most are taken. It then evicts a closed TCP connection, but no
	// UDP flow, so those take only half the ports.
	for protocol, flows := range map[lab.Protocol]int{lab.TCP: sized(33_000, 60_000), lab.UDP: 33_000} {
		inParallel(t, flows, func(i int) error {
			if protocol == lab.UDP {
				starting.Lock()
				defer starting.Unlock()
			}
			conn, err := s.Outside.DialFrom(protocol, s.Outside.At(lab.IPv4, 2000+i), service.NodePort(s.Node1.IPv4),
				lab.Patience)
			if err != nil {
				return err
			}
			defer conn.Close()
			_, err = conn.Ask()
			return err
		})
	}
}

// conntrackOf counts the node's TCP entries of IPv4, and the established ones among them.
func conntrackOf(t *testing.T, node *lab.Node) (entries, established int) {
	var flows []*netlink.ConntrackFlow
	lab.Must(t, node.Do(func() (err error) {
		flows, err = netlink.ConntrackTableList(netlink.ConntrackTable, unix.AF_INET)
		return err
	}))
	for _, flow := range flows {
		if flow.Forward.Protocol != unix.IPPROTO_TCP || flow.Forward.SrcIP.IsLoopback() {
			continue
		}
		entries++
		if tcp, _ := flow.ProtoInfo.(*netlink.ProtoInfoTCP); tcp != nil && tcp.State == nl.TCP_CONNTRACK_ESTABLISHED {
			established++
		}
	}
	return entries, established
}

func TestACrowdOfHandedOffConnectionsLeavesNothingInConntrack(t *testing.T) {
	s := newSite(t, lab.Options{})
	s.Node1.StartSluice(t, "--default-lane=relay")
	lab.Must(t, s.client.SetSysctls("net.ipv4.ip_local_port_range=2000 65000"))
	// This process holds both ends of each connection.
	conns := make([]*lab.Conn, min(sized(2000, 42_000), spareDescriptors(t)/2))
	t.Logf("%d connections", len(conns))
	inParallel(t, len(conns), func(i int) (err error) {
		if conns[i], err = s.client.Dial(lab.TCP, s.web.ClusterIP(lab.IPv4), lab.Patience); err == nil {
			_, err = conns[i].Ask()
		}
		return err
	})
	awaitMetricAtMost(t, s.Node1, 0, "sluice_relay_active_flows", "protocol=TCP")
	// This is enough for the bypass, during which conntrack misses segments.
	for range 3 {
		inParallel(t, len(conns), func(i int) error { return conns[i].Stream(1, 2000) })
	}
	if entries, established := conntrackOf(t, s.Node1); entries != len(conns) || established != len(conns) {
		t.Errorf("%d connections have %d entries, of which %d are established", len(conns), entries, established)
	}
	inParallel(t, len(conns), func(i int) error { return conns[i].Close() })
	lab.Eventually(t, "conntrack to see each connection end", func() error {
		if _, established := conntrackOf(t, s.Node1); established > 0 {
			return fmt.Errorf("%d are established", established)
		}
		return nil
	})
}

// socketMemory adds up what the TCP sockets of the relay's namespace hold, in both directions.
func socketMemory(t *testing.T, daemon *lab.Sluice) (sockets, total int) {
	files, err := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", daemon.PID()))
	lab.Must(t, err)
	own, err := os.Readlink(fmt.Sprintf("/proc/%d/ns/net", daemon.PID()))
	lab.Must(t, err)
	for _, file := range files {
		if target, _ := os.Readlink(file); !strings.HasPrefix(target, "net:") || target == own {
			continue
		}
		listing := daemon.Node.Exec(t, "nsenter", "--net="+file, "ss", "--tcp", "--numeric", "--memory")
		for _, match := range regexp.MustCompile(`skmem:\(r(\d+),.*,w(\d+),`).FindAllStringSubmatch(listing, -1) {
			received, _ := strconv.Atoi(match[1])
			queued, _ := strconv.Atoi(match[2])
			sockets, total = sockets+1, total+received+queued
		}
		break
	}
	return sockets, total
}

func TestStalledDownloadsHoldLittleInTheRelay(t *testing.T) {
	const clients, mebibyte = 100, 1 << 20
	s := newSite(t, lab.Options{})
	var sent atomic.Int64
	source := s.Service("source", s.Node2.AddPod(t, "source").Handle(t, 8080, func(conn *net.TCPConn) {
		for block := make([]byte, 64<<10); ; sent.Add(1) {
			if _, err := conn.Write(block); err != nil {
				return
			}
		}
	}))
	s.Apply(t, source)
	daemon := s.Node1.StartSluice(t, "--default-lane=relay", "--handoff=false")
	for range clients {
		conn, err := s.client.Dial(lab.TCP, source.ClusterIP(lab.IPv4), lab.Patience)
		lab.Must(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		// The kernel enlarges the buffers of a stream that is read quickly.
		_, err = io.CopyN(io.Discard, conn, 8*mebibyte)
		lab.Must(t, err)
	}
	lab.Eventually(t, "the downloads to stall", func() error {
		before := sent.Load()
		time.Sleep(300 * time.Millisecond)
		if sent.Load() > before {
			return errors.New("the server still writes")
		}
		return nil
	})
	sockets, held := socketMemory(t, daemon)
	t.Logf("%d sockets hold %d MiB", sockets, held/mebibyte)
	if sockets != 2*clients || held > 50*mebibyte {
		t.Errorf("want %d sockets, with 50 MiB at most", 2*clients)
	}
}
