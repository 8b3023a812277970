package datapath

import (
	"context"
	"encoding/binary"

	"github.com/cilium/ebpf/ringbuf"
	"golang.org/x/time/rate"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

// looseningsPerSecond bounds the daemon's work, however many connections come of age. The others ask again.
const looseningsPerSecond = 2000

// loosenOnRequest lets TCP connections be bypassed, by telling conntrack not to mind the
// segments that it will miss. It returns when ctx ends.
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
		// After an error the connection has ended, or else it will ask again.
		_ = d.kernel.loosen(record.RawSample)
	}
	return nil
}

func (k *kernel) loosen(sample []byte) error {
	var request bpf.CLoosening
	if _, err := binary.Decode(sample, binary.NativeEndian, &request); err != nil {
		return err
	}
	if err := k.conntrack.Loosen(tupleEnds(&request.Tuple)); err != nil {
		return err
	}
	return k.on(flowID(request.Slot, request.Generation), bpf.COperationOP_LOOSENED, new(bpf.CMessage))
}
