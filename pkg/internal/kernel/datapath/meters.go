package datapath

import (
	"errors"
	"time"

	"github.com/cilium/ebpf"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

// Meter holds the figures of a Service port on both lanes, for the time that the node has been metered.
type Meter struct {
	Flows, Retries, FailedFlows uint64
	// Payload counts bytes in both directions. It needs Options.Meters: an open Tail turns on only the other figures.
	Payload uint64
	// Refusals and Drops count packets.
	Refusals, Drops uint64
	FailedDials     map[contract.Cause]uint64
	// Handshakes has a count for each of HandshakeBounds, and one for all that took longer.
	Handshakes    [bpf.CHandshakeBucketsHANDSHAKE_BUCKETS]uint64
	HandshakeTime time.Duration
}

// HandshakeBounds returns the upper bounds of a Meter's handshake times.
func HandshakeBounds() []time.Duration {
	bounds := make([]time.Duration, bpf.CHandshakeBucketsHANDSHAKE_BUCKETS-1)
	for i := range bounds {
		bounds[i] = time.Duration(bpf.CHandshakeBucketsFIRST_BOUND_US) * time.Microsecond << i
	}
	return bounds
}

// Add adds another port's figures.
func (m *Meter) Add(other *Meter) {
	m.Flows += other.Flows
	m.Retries += other.Retries
	m.FailedFlows += other.FailedFlows
	m.Payload += other.Payload
	m.Refusals += other.Refusals
	m.Drops += other.Drops
	m.HandshakeTime += other.HandshakeTime
	for i, count := range other.Handshakes {
		m.Handshakes[i] += count
	}
	if m.FailedDials == nil {
		m.FailedDials = map[contract.Cause]uint64{}
	}
	for cause, count := range other.FailedDials {
		m.FailedDials[cause] += count
	}
}

func readMeters(maps map[string]*ebpf.Map) (map[model.PortID]*Meter, error) {
	meters := map[model.PortID]*Meter{}
	return meters, each(maps, bpf.CMapMeters, func(id uint64, m bpf.CMeter) {
		meter := &Meter{
			Flows: m.Flows, Retries: m.Retries, FailedFlows: m.FailedFlows, Payload: m.Payload, Refusals: m.Refusals,
			Drops:       m.Drops,
			FailedDials: map[contract.Cause]uint64{}, Handshakes: m.Handshakes,
			HandshakeTime: time.Duration(m.HandshakesUs) * time.Microsecond,
		}
		for number, cause := range causes {
			meter.FailedDials[cause] = m.DialFailures[number]
		}
		meters[model.PortID(id)] = meter
	})
}

// Meters returns those of the ports that have had traffic.
func (d *Datapath) Meters() (map[model.PortID]*Meter, error) { return readMeters(d.collection.Maps) }

// Meters returns those of the ports that have had traffic.
func (r *Reader) Meters() (map[model.PortID]*Meter, error) { return readMeters(r.maps) }

// ServiceName returns "namespace/name:port", or nothing for a port that is gone.
func (r *Reader) ServiceName(port model.PortID) string { return r.serviceName(uint64(port)) }

// dropOrphanedMeters makes room for the meters of new ports.
func (w *Writer) dropOrphanedMeters() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	return each(w.maps, bpf.CMapMeters, func(id uint64, _ bpf.CMeter) {
		if errors.Is(w.maps[bpf.CMapServices].Lookup(id, new(bpf.CService)), ebpf.ErrKeyNotExist) {
			_ = w.maps[bpf.CMapMeters].Delete(id) // after an error, the next thorough sweep tries again
		}
	})
}
