package tcp

import (
	"log/slog"
	"net/netip"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/userspace/internal/gate"
	"github.com/sluice-proxy/sluice/userspace/internal/poll"
)

var (
	greedy = netip.MustParseAddr("10.244.0.2")
	modest = netip.MustParseAddr("10.244.0.3")
	epoch  = time.Unix(1e9, 0)
)

// newIdleQuota has a gate that is never enabled, and so steers nothing.
func newIdleQuota(t *testing.T, capacity int) *quota {
	loop, err := poll.New()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(loop.Close)
	gate := gate.New(nil, time.Second, slog.New(slog.DiscardHandler))
	gate.Monitor(loop, func() {})
	return newQuota(capacity, gate)
}

func TestTheLaneClosesEarlyAndReopensLate(t *testing.T) {
	q := newIdleQuota(t, 100)
	for used := 1; used <= 90; used++ {
		q.take(greedy)
		if q.full != (used >= 80) {
			t.Fatalf("rising to %d of 100, full is %t", used, q.full)
		}
	}
	for used := 89; used >= 0; used-- {
		q.give(greedy)
		q.review(epoch)
		if q.full != (used > 70) {
			t.Fatalf("falling to %d of 100, full is %t", used, q.full)
		}
	}
	var stats contract.Stats
	q.gate.AddTo(&stats, epoch)
	if stats.Overloads != 1 {
		t.Errorf("it counts as %d overloads", stats.Overloads)
	}
}

func TestOneClientGetsHalf(t *testing.T) {
	q := newIdleQuota(t, 100)
	for taken := 1; taken <= 60; taken++ {
		if within := q.take(greedy); within != (taken <= 50) {
			t.Fatalf("connection %d is within the share: %t", taken, within)
		}
	}
	if !q.take(modest) {
		t.Error("another client is refused")
	}
	for range 60 {
		q.give(greedy)
	}
	if len(q.byClient) != 1 || q.inUse() != 1 {
		t.Errorf("%d connections are left, by %v", q.inUse(), q.byClient)
	}
}

func TestAShortageClosesTheLaneForASecond(t *testing.T) {
	q := newIdleQuota(t, 100)
	q.shortage(epoch)
	q.review(epoch.Add(time.Second))
	if !q.full {
		t.Error("the lane reopened within the second")
	}
	q.review(epoch.Add(time.Second + 1))
	if q.full {
		t.Error("the lane stayed closed")
	}
}
