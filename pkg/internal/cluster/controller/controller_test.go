package controller

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/object"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/source"
)

// bench is a controller's source, plane and observer at once. It writes down every call.
type bench struct {
	*Controller
	t *testing.T

	mu      sync.Mutex
	calls   []string
	refusal error
	behind  bool
}

func newBench(t *testing.T, held bool) *bench {
	b := &bench{t: t}
	b.Controller = New(Options{
		Source: idleSource{}, Planes: []Plane{{Plane: b, Name: "test"}}, Observer: b, Held: held,
		Log: slog.New(slog.DiscardHandler),
	})
	go func() { _ = b.Run(t.Context()) }()
	return b
}

type idleSource struct{}

func (idleSource) Run(ctx context.Context, _ *source.Inbox) { <-ctx.Done() }
func (idleSource) String() string                           { return "test" }

func (b *bench) locked(f func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	f()
}

func (b *bench) note(call string) { b.locked(func() { b.calls = append(b.calls, call) }) }

func (b *bench) SetNode(node *model.Node) error {
	b.note(map[bool]string{false: "node", true: "stale node"}[node.ServicesStale])
	return nil
}

func (b *bench) Prune() error { b.note("prune"); return nil }

func (b *bench) Apply(services []*model.Service) (failures []model.Failure) {
	for _, service := range services {
		b.note(service.Name.Name)
		b.locked(func() {
			if b.refusal != nil {
				failures = append(failures, model.Failure{Service: service.Name, Err: b.refusal})
			}
		})
	}
	return failures
}

func (b *bench) Queued(family model.Family) {
	b.locked(func() { b.behind = b.behind || family == model.IPv4 })
}
func (b *bench) Synced(sync Sync) {
	b.locked(func() { b.behind = b.behind && sync.Family != model.IPv4 })
}

func (*bench) Changed(int, int)                       {}
func (*bench) Programmed(model.Family, time.Duration) {}
func (*bench) NodeEligible(bool)                      {}
func (*bench) Warn(Warning)                           {}

func (b *bench) put(listed bool, name string, port uint16) {
	b.inbox.Put(func(changes *source.Changes) {
		changes.Condition.Listed = listed
		changes.Services.Set(object.Key{Name: name}, &object.Service{
			ClusterIPs: []netip.Addr{netip.MustParseAddr("10.96.0.1")},
			Ports:      []object.ServicePort{{Protocol: model.TCP, Port: port}},
		})
	})
}

func (b *bench) expect(want ...string) {
	b.t.Helper()
	synctest.Wait()
	b.locked(func() {
		slices.Sort(b.calls)
		if !slices.Equal(b.calls, want) {
			b.t.Errorf("the plane had the calls %q, want %q", b.calls, want)
		}
		b.calls = nil
	})
}

func TestOnlyWhatChangedIsAppliedAndOnlyAfterAFullList(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBench(t, false)
		b.put(false, "a", 80)
		b.expect()
		b.put(true, "b", 80)
		b.expect("a", "b", "node", "prune")
		b.put(true, "a", 80)
		b.put(true, "b", 81)
		b.expect("b")
	})
}

func TestThePlanesHearWhileAWatchIsBroken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBench(t, false)
		b.put(true, "a", 80)
		b.expect("a", "node", "prune")
		b.inbox.Put(func(changes *source.Changes) { changes.Condition.Errors = []string{"watch services: refused"} })
		b.expect("stale node")
		b.inbox.Put(func(changes *source.Changes) { changes.Condition.Errors = nil })
		b.expect("node")
	})
}

func TestResumeGivesEverythingAnew(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBench(t, true)
		b.put(true, "a", 80)
		<-b.Listed()
		b.expect()
		b.Resume()
		b.expect("a", "node", "prune")
		b.Hold()
		b.put(true, "b", 80)
		b.expect()
		b.Resume()
		b.expect("a", "b", "node", "prune")
	})
}

func TestARefusedServiceIsRetried(t *testing.T) {
	// Only a fault of the node itself may make it unhealthy.
	for refusal, wantBehind := range map[error]bool{errors.New("out of memory"): true,
		fmt.Errorf("%w: too large", model.ErrUnservable): false} {
		synctest.Test(t, func(t *testing.T) {
			b := newBench(t, false)
			b.locked(func() { b.refusal = refusal })
			b.put(true, "a", 80)
			b.expect("a", "node", "prune")
			time.Sleep(firstRetry)
			b.expect("a")
			if status := b.Status(); status.FailingServices != 1 || len(status.Warnings) == 0 || b.behind != wantBehind {
				t.Errorf("after %q: behind is %t, and the status %+v", refusal, b.behind, status)
			}

			b.locked(func() { b.refusal = nil })
			time.Sleep(2 * lastRetry)
			b.expect("a")
			if status := b.Status(); status.FailingServices != 0 || b.behind {
				t.Errorf("after the retry: behind is %t, and the status %+v", b.behind, status)
			}
		})
	}
}
