package datapath

import (
	"context"
	"encoding/binary"

	"github.com/cilium/ebpf/ringbuf"
	"golang.org/x/time/rate"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

// looseningsPerSecond bounds the daemon's work, however many connections qualify for the bypass. A request that finds
// the ring buffer full is lost, and a later packet of the connection repeats it.
const looseningsPerSecond = 2000

// loosenOnRequest serves eBPF's requests to turn off conntrack's window check for a TCP connection. The bypass needs
// that: conntrack misses the bypassed segments, and would take later ones for invalid. It returns when ctx ends.
func (d *Datapath) loosenOnRequest(ctx context.Context) error {
	requests, err := ringbuf.NewReader(d.collection.Maps[bpf.CMapLoosenings])
	if err != nil {
		return err
	}
	defer requests.Close()
	defer context.AfterFunc(ctx, func() { _ = requests.Close() })()
	pace := rate.NewLimiter(looseningsPerSecond, looseningsPerSecond/10)
	var record ringbuf.Record
	for pace.Wait(ctx) == nil {
		if err := requests.ReadInto(&record); err != nil {
			return err
		}
		var request bpf.CLoosening
		if _, err := binary.Decode(record.RawSample, binary.NativeEndian, &request); err != nil {
			return err
		}
		// After an error the connection has ended, or else it will ask again.
		_ = d.kernel.loosen(flowID(request.Slot, request.Generation), &request.Tuple)
	}
	return nil
}

func (k *kernel) loosen(id contract.FlowID, original *bpf.CTuple) error {
	if err := k.conntrack.Loosen(tupleEnds(original)); err != nil {
		return err
	}
	return k.on(id, bpf.COperationOP_LOOSENED, new(bpf.CMessage))
}
