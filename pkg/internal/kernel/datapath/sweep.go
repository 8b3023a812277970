package datapath

import (
	"context"
	"errors"
	"time"

	"github.com/cilium/ebpf"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

const (
	sweepInterval = 3 * time.Second
	// The first sweep and every so many after it look in the slots that seem unused too.
	thoroughEvery = 100
	slotsPerWord  = 64
	// settlePatience is longer than a live relay takes to notice a hand-off.
	settlePatience = 10 * time.Second
)

// Run looks after the flow table until ctx ends. Traffic does not depend on it.
func (d *Datapath) Run(ctx context.Context) {
	s := sweeper{Datapath: d, end: d.slots()}
	// Flows from a larger table keep their slots.
	if err := each(d.collection.Maps, bpf.CMapFlows, func(slot uint32, _ bpf.CFlowEntry) { s.end = max(s.end, slot+1) }); err != nil {
		d.log.Warn("cannot read the flow table", "error", err)
	}
	ticker := time.NewTicker(sweepInterval)
	defer ticker.Stop()
	for {
		if err := errors.Join(s.sweep(ctx), d.untrackDeparted()); err != nil {
			d.log.Warn("cannot sweep the flow table", "error", err)
		}
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
	}
}

type sweeper struct {
	*Datapath
	end    uint32
	sweeps int
	// unsettled says since when each hand-off of the last sweep has awaited the relay.
	unsettled map[contract.FlowID]time.Time
}

func (s *sweeper) sweep(ctx context.Context) error {
	if first, err := s.collection.Maps[bpf.CMapFlows].NextKeyBytes(nil); first == nil {
		s.liveFlows.Store(0)
		return err
	}
	earlier := s.unsettled
	s.unsettled = map[contract.FlowID]time.Time{}
	var message bpf.CMessage
	progress := &message.Call.Sweep
	if s.sweeps%thoroughEvery == 0 {
		progress.Thorough = 1
	}
	s.sweeps++
	for progress.End = s.end; progress.Next < progress.End && ctx.Err() == nil; {
		progress.Chore = uint32(bpf.CChoreCHORE_NONE)
		if err := s.kernel.call(bpf.COperationOP_SWEEP, &message); err != nil {
			return err
		}
		switch flow := &message.Flow; bpf.CChore(progress.Chore) {
		case bpf.CChoreCHORE_NONE:
		case bpf.CChoreCHORE_SETTLE:
			s.settle(idOf(flow), earlier[idOf(flow)])
		case bpf.CChoreCHORE_PROBE:
			s.kernel.send(keepalive(flow))
		case bpf.CChoreCHORE_ABORT:
			s.kernel.send(reset(flow, clientSide))
			s.kernel.send(reset(flow, endpointSide))
		}
	}
	s.liveFlows.Store(int64(progress.Live))
	return nil
}

// settle finishes a hand-off whose daemon died in the middle of it.
func (s *sweeper) settle(id contract.FlowID, since time.Time) {
	if since.IsZero() {
		since = time.Now()
	}
	if time.Since(since) < settlePatience || s.kernel.Settle(id) != nil {
		s.unsettled[id] = since
	}
}

// untrackDeparted deletes the conntrack entries of handed-off flows that have gone.
func (d *Datapath) untrackDeparted() error {
	departed := d.collection.Maps[bpf.CMapDeparted]
	for range departed.MaxEntries() {
		var leg bpf.CTuple
		switch err := departed.LookupAndDelete(nil, &leg); {
		case errors.Is(err, ebpf.ErrKeyNotExist):
			return nil
		case err != nil:
			return err
		}
		from, to := tupleEnds(&leg)
		// A new flow may have the same addresses by now, and the entry with them.
		if _, err := d.kernel.Find(model.TCP, from, to); !errors.Is(err, contract.ErrNoFlow) {
			continue
		}
		if err := d.kernel.conntrack.Delete(model.TCP, from, to); err != nil {
			return err
		}
	}
	return nil
}
