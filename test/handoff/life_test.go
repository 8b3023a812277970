package handoff

import (
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/checksum"
	"github.com/sluice-proxy/sluice/internal/netlab/echo"
	"github.com/sluice-proxy/sluice/test/lab"
)

var streamMiB = flag.Int64("stream-mib", 32, "the size of the long stream, which wraps its numbers past 4096")

type pair struct {
	*lab.Lab
	client, server *lab.Pod
	service        *lab.Service
}

func newPair(t *testing.T, serve func(*lab.Pod) lab.Backend) *pair {
	t.Parallel()
	l := lab.New(t, lab.Options{})
	p := &pair{Lab: l, client: l.Node1.AddPod(t, "client"), server: l.Node2.AddPod(t, "server")}
	p.service = l.Service("web", serve(p.server)).WithNodePort()
	l.Apply(t, p.service)
	l.Node1.StartSluice(t)
	return p
}

func newEchoPair(t *testing.T) *pair {
	return newPair(t, func(pod *lab.Pod) lab.Backend { return pod.Serve(t, 8080) })
}

func TestLongStream(t *testing.T) {
	p := newEchoPair(t)
	conn, _ := p.Node1.OpenInKernel(t, p.client.Host, lab.TCP, p.service.ClusterIP(lab.IPv4))
	lab.Must(t, conn.Stream(1, *streamMiB<<20))
	t.Logf("%d MiB each way", *streamMiB)
}

// flood writes a pattern until stop is set.
func flood(conn *net.TCPConn, stop *atomic.Bool) error {
	for pattern := echo.Pattern(1); !stop.Load(); {
		if _, err := io.CopyN(conn, pattern, 1<<18); err != nil {
			return err
		}
	}
	return conn.CloseWrite()
}

func drink(conn *net.TCPConn) error {
	if err := echo.Verify(conn, 1, 1<<62); !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) {
		return err
	}
	return nil
}

func TestAStreamThatIsNeverQuietIsHandedOff(t *testing.T) {
	for name, sends := range map[string][2]bool{"up": {true, false}, "down": {false, true}, "both": {true, true}} {
		t.Run(name, func(t *testing.T) {
			var stop atomic.Bool
			var peers errgroup.Group
			play := func(conn *net.TCPConn, me side) error {
				var halves errgroup.Group
				if sends[me] {
					halves.Go(func() error { return flood(conn, &stop) })
				}
				if sends[1-me] {
					halves.Go(func() error { return drink(conn) })
				}
				return halves.Wait()
			}
			served := make(chan error, 1)
			p := newPair(t, func(pod *lab.Pod) lab.Backend {
				return pod.Handle(t, 8080, func(conn *net.TCPConn) { served <- play(conn, server) })
			})
			conn, err := p.client.DialContext(t.Context(), "tcp", p.service.ClusterIP(lab.IPv6).String())
			lab.Must(t, err)
			defer conn.Close()
			lab.Must(t, conn.SetDeadline(time.Now().Add(stallLimit())))
			began := time.Now()
			peers.Go(func() error { return play(conn.(*net.TCPConn), client) })
			p.Node1.AwaitMetric(t, 1, "sluice_handoffs_total")
			t.Log("handed off within", time.Since(began))
			time.Sleep(100 * time.Millisecond)
			stop.Store(true)
			lab.Must(t, errors.Join(peers.Wait(), <-served))
		})
	}
}

func TestKeepalivesCross(t *testing.T) {
	p := newEchoPair(t)
	conn, reply := p.Node1.OpenInKernel(t, p.client.Host, lab.TCP, p.service.ClusterIP(lab.IPv4))
	eager := net.KeepAliveConfig{Enable: true, Idle: time.Second, Interval: time.Second, Count: 2}
	lab.Must(t, conn.Conn.(*net.TCPConn).SetKeepAliveConfig(eager))
	// Longer than the probes take to give up, and than the table keeps a flow that is not established.
	time.Sleep(14 * time.Second)
	lab.Expect(t, conn, reply)

	p.server.Silence(t)
	lab.Must(t, conn.SetDeadline(time.Now().Add(stallLimit())))
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, syscall.ETIMEDOUT) {
		t.Errorf("with the server dead, read gave %v", err)
	}
}

func TestAnEndpointThatLeavesKeepsItsConnectionsWhileItAnswers(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{})
	client := l.Node1.AddPod(t, "client")
	dead, alive := l.Node2.AddPod(t, "dead").Serve(t, 8080), l.Node2.AddPod(t, "alive").Serve(t, 8080)
	l.Node1.StartSluice(t)
	var doomed []*lab.Conn
	spared := map[*lab.Conn]lab.Reply{}
	for _, lane := range []string{"relay", "direct"} {
		first, second := l.Service("dead-"+lane, dead).WithLane(lane).WithNodePort(),
			l.Service("alive-"+lane, alive).WithLane(lane).WithNodePort()
		l.Apply(t, first, second)
		l.Settle(t)
		for i, from := range []*lab.Host{client.Host, l.Outside, l.Node1.Host, l.Node1.Host} {
			on := []lab.Addresses{l.Node1.Addresses, l.Node1.Addresses, l.Node1.Addresses,
				lab.Loopback}[i].IP(lab.Families[i%2])
			conn, _ := from.Open(t, lab.TCP, first.NodePort(on))
			doomed = append(doomed, conn)
			conn, reply := from.Open(t, lab.TCP, second.NodePort(on))
			spared[conn] = reply
		}
		l.Apply(t, first.SetEndpoints(), second.SetEndpoints())
	}
	l.Node1.AwaitMetric(t, 6, "sluice_handoffs_total")
	dead.Host.Silence(t)

	for _, conn := range doomed {
		lab.Must(t, conn.SetDeadline(time.Now().Add(20*time.Second+lab.Patience)))
		if _, err := conn.Read(make([]byte, 1)); lab.OutcomeOf(err) != lab.Reset {
			t.Errorf("the connection from %s to %s ended with %v, want a reset", conn.Source(), conn.RemoteAddr(), err)
		}
	}
	for conn, reply := range spared {
		lab.Expect(t, conn, reply)
	}
}

func TestAForgedResetEndsNothing(t *testing.T) {
	p := newEchoPair(t)
	to := p.service.ClusterIP(lab.IPv4)
	conn, reply := p.Node1.OpenInKernel(t, p.client.Host, lab.TCP, to)
	before := p.Node1.Flows(t)[0]
	// Only the sequence number is wrong, as it would be for someone who cannot see the connection.
	reset := binary.BigEndian.AppendUint16(nil, conn.Source().Port())
	reset = append(reset, 0, lab.ServicePort, 1, 2, 3, 4, 0, 0, 0, 0, 0x50, 0x04, 0, 0, 0, 0, 0, 0)
	binary.BigEndian.PutUint16(reset[16:], checksum.Transport(unix.IPPROTO_TCP, p.client.IPv4, to.Addr(), reset))
	lab.Must(t, p.client.Do(func() error {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_RAW, unix.IPPROTO_TCP)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		return unix.Sendto(fd, reset, 0, &unix.SockaddrInet4{Addr: to.Addr().As4()})
	}))
	if flows := p.Node1.Flows(t); len(flows) != 1 || flows[0].State != "established" ||
		flows[0].BytesOut < before.BytesOut+40 {
		t.Errorf("the table has %+v, want the flow open, and the reset counted on top of %+v", flows, before)
	}
	lab.Expect(t, conn, reply)

	lab.Must(t, errors.Join(conn.Conn.(*net.TCPConn).SetLinger(0), conn.Close()))
	if flows := p.Node1.Flows(t); len(flows) != 1 || flows[0].State != "closed" {
		t.Errorf("after a true reset the table has %+v", flows)
	}
}

func TestNothingIsLeftBehind(t *testing.T) {
	p := newEchoPair(t)
	for i, from := range []*lab.Host{p.client.Host, p.Outside, p.Node1.Host, p.client.Host} {
		for _, family := range lab.Families {
			conn, _ := p.Node1.OpenInKernel(t, from, lab.TCP, p.service.NodePort(p.Node1.IP(family)))
			lab.Must(t, conn.Stream(1, 100_000))
			if i == 3 {
				lab.Must(t, conn.Conn.(*net.TCPConn).SetLinger(0))
			}
			lab.Must(t, conn.Close())
		}
	}
	lab.Within(t, 15*time.Second+lab.Patience, "the flows and their conntrack entries to go", func() error {
		flows := p.Node1.Flows(t)
		tracked := p.Node1.Exec(t, "conntrack", "--dump", "--proto=tcp", "--state=ESTABLISHED")
		sockets := p.Node1.Exec(t, "ss", "-Htan", "dport = :8080")
		if len(flows) > 0 || strings.Contains(tracked, "ESTABLISHED") || strings.TrimSpace(sockets) != "" {
			return fmt.Errorf("there are %+v\n%s%s", flows, tracked, sockets)
		}
		return nil
	})
	if drops, err := p.Node1.InvalidDrops(); drops > 0 || err != nil {
		t.Errorf("the firewall dropped %d packets as invalid: %v", drops, err)
	}
}
