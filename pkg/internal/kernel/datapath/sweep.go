package datapath

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

const (
	sweepInterval = 3 * time.Second
	// The first sweep, and one in every thoroughEvery after it, also reads the slots that the bitmap flow_slot_bits
	// marks as free, since a migration may have lost bits.
	thoroughEvery = 100
	slotsPerWord  = 64
)

// Run looks after the flow table and conntrack until ctx ends. Traffic does not depend on it.
func (d *Datapath) Run(ctx context.Context) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	tasks.Go(func() { d.followChanges(ctx) })
	tasks.Go(func() {
		if err := d.loosenOnRequest(ctx); err != nil && ctx.Err() == nil {
			d.log.Error("TCP connections will not get the bypass", "error", err)
		}
	})

	s := sweeper{Datapath: d, end: d.slots()}
	// After --max-flows has been lowered, migrated flows keep slots past the table's new size. Sweep those too.
	err := each(d.collection.Maps, bpf.CMapFlowRecords, func(slot uint32, _ bpf.CFlowEntry) { s.end = max(s.end, slot+1) })
	if err != nil {
		d.log.Warn("cannot read the flow table", "error", err)
	}
	ticker := time.NewTicker(sweepInterval)
	defer ticker.Stop()
	for {
		if err := errors.Join(s.sweep(ctx), d.sweepFormat1(), d.dropRetiredNumbers()); err != nil {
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
	// counted is true if the last sweep counted each endpoint's open flows, for least-connection.
	counted bool
}

func (s *sweeper) sweep(ctx context.Context) error {
	var message bpf.CMessage
	progress := &message.Call.Sweep
	if s.sweeps%thoroughEvery == 0 {
		progress.Thorough = 1
		if err := s.dropOrphanedMeters(); err != nil {
			s.log.Warn("cannot remove the meters of deleted Services", "error", err)
		}
	}
	s.sweeps++
	counts, err := s.beginLoadEra()
	if err != nil {
		return err
	}
	// After the last port has stopped using least-connection, one more recount takes its flows out of the map loads.
	progress.Recounts = uint32(count(counts || s.counted))
	s.counted = counts
	for progress.End = s.end; progress.Done == 0; {
		if ctx.Err() != nil {
			return nil
		}
		progress.Task = uint32(bpf.CTaskTASK_NONE)
		if err := s.kernel.call(bpf.COperationOP_SWEEP, &message); err != nil {
			return err
		}
		switch flow := &message.Flow; bpf.CTask(progress.Task) {
		case bpf.CTaskTASK_NONE:
		case bpf.CTaskTASK_KEEPALIVE:
			s.kernel.send(flow, keepalive(flow))
		case bpf.CTaskTASK_ABORT:
			s.kernel.abort(flow)
		}
	}
	s.liveFlows.Store(int64(progress.Live))
	if counts {
		return s.endLoadEra()
	}
	return nil
}

// abort resets both ends of a connection. The reset that passes conntrack also ends its entry there.
func (k *kernel) abort(flow *bpf.CFlow) {
	k.send(flow, reset(flow, clientSide))
	k.send(flow, reset(flow, endpointSide))
}
