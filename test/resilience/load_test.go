// Package resilience upgrades, kills, starves and floods the daemon.
package resilience

import (
	"context"
	"fmt"
	"log"
	"net/netip"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/test/lab"
)

func TestMain(m *testing.M) {
	if role := os.Getenv(holderRole); role == "" {
		lab.Main(m)
	} else if err := playHolder(role); err != nil {
		log.Fatal(err)
	}
}

// site is a client and a Service with a local and a remote endpoint.
type site struct {
	*lab.Lab
	client  *lab.Pod
	servers []*lab.Server
	web     *lab.Service
}

func newSite(t *testing.T, options lab.Options) *site {
	s := &site{Lab: lab.New(t, options)}
	s.client = s.Node1.AddPod(t, "client")
	for i, node := range s.Nodes {
		s.servers = append(s.servers, node.AddPod(t, fmt.Sprint("web-", i)).Serve(t, 8080))
	}
	s.web = s.Service("web", s.servers[0], s.servers[1]).WithNodePort()
	s.Apply(t, s.web)
	return s
}

// takeOver returns once a new daemon has replaced the old one, which is then stopped.
func takeOver(t *testing.T, old *lab.Sluice, flags ...string) *lab.Sluice {
	t.Helper()
	next := old.Node.LaunchSluice(t, flags...)
	next.AwaitLog(t, "msg=serving")
	old.AwaitLog(t, "a later daemon serves this node")
	old.Stop(t)
	return next
}

// failToTakeOver runs a successor that writes the maps and gets the old daemon's sockets, and then cannot attach.
func failToTakeOver(t *testing.T, node *lab.Node, flags ...string) {
	t.Helper()
	const withoutSysctls = `mount -t tmpfs none /proc/sys/net/ipv4 && exec "$@"`
	args := append([]string{"--mount", "sh", "-c", withoutSysctls, "sh", lab.Binary(t)}, node.SluiceArgs(flags...)...)
	failed := node.Spawn(t, "unshare", args...)
	if code := failed.AwaitExit(t); code != 1 || !strings.Contains(failed.Log(), "set up the relay's namespace") {
		t.Fatalf("the successor exited with %d:\n%s", code, failed.Log())
	}
}

// load repeats work in the background until it is stopped. Any failure fails the test.
type load struct {
	t       *testing.T
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup
	rounds  atomic.Int64
}

// newLoad returns a load that the test must stop before it returns. Clean-ups run
// last first, so they would kill a later daemon under the traffic.
func newLoad(t *testing.T) *load {
	l := &load{t: t}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	t.Cleanup(func() {
		if l.ctx.Err() == nil && !t.Failed() {
			t.Error("the test returned without stopping its load")
		}
		l.stop()
	})
	return l
}

func (l *load) repeat(what string, pause time.Duration, work func(round uint64) error) {
	l.running.Go(func() {
		for round := uint64(0); ; round++ {
			if err := work(round); err != nil {
				l.t.Errorf("%s, round %d: %v", what, round, err)
				return
			}
			l.rounds.Add(1)
			select {
			case <-l.ctx.Done():
				return
			case <-time.After(pause):
			}
		}
	})
}

func (l *load) connectRepeatedly(from *lab.Host, protocol lab.Protocol, to netip.AddrPort) {
	l.repeat(fmt.Sprintf("new %s flows from %s to %s", protocol, from.Name(), to), 5*time.Millisecond, func(uint64) error {
		_, err := from.Probe(protocol, to, lab.Patience)
		return err
	})
}

func (l *load) stop() {
	l.cancel()
	l.running.Wait()
}

func awaitMetricAtMost(t *testing.T, node *lab.Node, most float64, name string, labels ...string) {
	t.Helper()
	lab.Within(t, 15*time.Second+lab.Patience, name+" to fall", func() error {
		if value := node.Metrics(t).Sum(name, labels...); value > most {
			return fmt.Errorf("it is %v, want %v at most", value, most)
		}
		return nil
	})
}
