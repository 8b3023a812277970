package datapath

import (
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

func TestTheSweepMeetsEveryFlow(t *testing.T) {
	r, g := newRig(t), newGenerator()
	s := sweeper{Datapath: r.Datapath, end: r.slots()}
	live := 0
	addAndSweep := func() {
		t.Helper()
		for range 200 {
			way := g.route(r, model.UDP, model.Direct)
			r.open(way)
			live += count(r.outlasts(way, time.Duration(g.IntN(2))*time.Hour))
		}
		must(t, s.sweep(t.Context()))
		if counted, held := int(r.liveFlows.Load()), r.countKeys(r.maps[bpf.CMapFlows]); counted != live || held != live {
			t.Fatalf("of %d live flows the sweep counted %d, and left %d", live, counted, held)
		}
	}
	for range 3 {
		addAndSweep()
	}

	// As after a migration that brought the flows and not their bits.
	for word := range r.maps[bpf.CMapUsedSlots].MaxEntries() {
		must(t, r.maps[bpf.CMapUsedSlots].Put(word, uint64(0)))
	}
	s.sweeps = thoroughEvery
	addAndSweep()
	addAndSweep()
}
