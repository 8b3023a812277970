package datapath

import (
	"math"
	"math/rand/v2"
	"net/netip"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

// writeBalancing writes the entry of a port that needs more than a uniform random choice. The port's members and
// choices must have been written already.
func (w *Writer) writeBalancing(id model.PortID, port *model.Port) error {
	asked := port.Balancing
	if asked.Algorithm == model.LeastConnection {
		if err := w.growAtFirstUse(bpf.CMapLoads); err != nil {
			return err
		}
	}
	old := w.balancings.entries[uint64(id)]
	entry := bpf.CBalancing{
		Algorithm: uint8(asked.Algorithm), ProxyVersion: uint8(asked.Proxy),
		SlowStart: uint64(asked.SlowStart), Holds: asked.Hold > 0,
	}
	for _, set := range model.Sets() {
		line, err := w.writeLine(id, port, set)
		if err != nil {
			return err
		}
		line.Position = old.Lines[set].Position
		entry.Lines[set] = line
	}
	// Writing the entry overwrites the round-robin position that eBPF keeps in it. Start at a random one, or all nodes
	// would send their next flow to the same endpoint after each change.
	if entry != old {
		for set := range entry.Lines {
			entry.Lines[set].Position = uint64(rand.Uint32())
		}
	}
	if err := w.balancings.set(uint64(id), entry); err != nil {
		return err
	}
	return w.trimPages(id, entry)
}

// writeLine describes a set as a line on which each endpoint takes a length equal to its weight, so that eBPF picks an
// endpoint by picking a point. It writes pages only for unequal weights or source-hash.
func (w *Writer) writeLine(id model.PortID, port *model.Port, set model.Set) (bpf.CLine, error) {
	weights := reducedWeights(port, set)
	line := bpf.CLine{Size: uint32(len(weights)), Oldest: math.MaxUint64}
	for addr, weight := range weights {
		line.Length += uint64(weight)
		line.Oldest = min(line.Oldest, w.members.entries[memberKey(id, model.Endpoint{Addr: addr})].Since)
	}
	line.Stride = strideFor(line.Length)
	if line.Length == uint64(line.Size) && port.Balancing.Algorithm != model.SourceHash {
		return line, nil
	}
	var err error
	line.Pages, err = w.writePages(id, set, weights)
	return line, err
}

func (w *Writer) removeBalancing(id model.PortID) error {
	if _, present := w.balancings.entries[uint64(id)]; !present {
		return nil
	}
	if err := w.balancings.remove(uint64(id)); err != nil {
		return err
	}
	return w.trimPages(id, bpf.CBalancing{})
}

// reducedWeights divides the weights of a set's endpoints by their greatest common divisor.
func reducedWeights(port *model.Port, set model.Set) map[netip.AddrPort]uint32 {
	weights := map[netip.AddrPort]uint32{}
	var divisor uint64
	for _, endpoint := range port.Endpoints {
		if endpoint.In(set) {
			weight := max(endpoint.Weight, 1)
			weights[endpoint.Addr], divisor = uint32(weight), gcd(divisor, uint64(weight))
		}
	}
	for addr := range weights {
		weights[addr] /= uint32(divisor)
	}
	return weights
}

func gcd(a, b uint64) uint64 {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}

// strideFor returns round-robin's step along a line. It is coprime with the length, so each round visits every point
// once. It is near length/φ, which interleaves the endpoints, so a heavy one does not get all its turns in a row.
func strideFor(length uint64) uint64 {
	stride := max(uint64(float64(length)/math.Phi), 1)
	for gcd(stride, length) != 1 {
		stride++
	}
	return stride
}

// beginLoadEra starts a fresh count of each endpoint's open flows, if any port uses least-connection, and reports
// whether one does. The sweep recounts every flow under the new era, so errors in the old counts do not build up.
func (w *Writer) beginLoadEra() (bool, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, entry := range w.balancings.entries {
		if model.Algorithm(entry.Algorithm) == model.LeastConnection {
			settings := w.settings.entries[0]
			settings.LoadEra++
			return true, w.settings.set(0, settings)
		}
	}
	return false, nil
}

// endLoadEra deletes the counts of earlier eras. Call it after a whole sweep, which has recounted every open flow.
func (w *Writer) endLoadEra() error {
	const eraShift = 24
	w.mu.Lock()
	defer w.mu.Unlock()
	var stale []uint32
	err := each(w.maps, bpf.CMapLoads, func(key uint32, _ int64) {
		if uint8(key>>eraShift) != w.settings.entries[0].LoadEra {
			stale = append(stale, key)
		}
	})
	if err == nil && len(stale) > 0 {
		_, err = w.maps[bpf.CMapLoads].BatchDelete(stale, nil)
	}
	return err
}
