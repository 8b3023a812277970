package datapath

import (
	"net/netip"
	"slices"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

func choiceKey(id model.PortID, set model.Set, index uint32) bpf.CChoiceKey {
	return bpf.CChoiceKey{PortId: uint64(id), Set: uint32(set), Index: index}
}

// writeChoices stores a set's endpoints, which must be sorted, at the indexes from zero up, and returns their count.
// Each keeps its index if it can, so one change costs one write however large the set.
func (w *Writer) writeChoices(id model.PortID, set model.Set, endpoints []netip.AddrPort) (uint32, error) {
	size := uint32(len(endpoints))
	numbered, placed := make([]netip.AddrPort, size), make([]bool, size)
	for index := range size {
		holder := fromEndpoint(w.choices.entries[choiceKey(id, set, index)])
		if i, stays := slices.BinarySearchFunc(endpoints, holder, netip.AddrPort.Compare); stays && !placed[i] {
			numbered[index], placed[i] = holder, true
		}
	}
	next := 0
	for index, endpoint := range numbered {
		for ; !endpoint.IsValid(); next++ {
			if !placed[next] {
				endpoint = endpoints[next]
			}
		}
		if err := w.choices.set(choiceKey(id, set, uint32(index)), toEndpoint(endpoint)); err != nil {
			return 0, err
		}
	}
	return size, nil
}

// trimChoices removes the entries past each set's size, last first so that a
// failure leaves no gap.
func (w *Writer) trimChoices(id model.PortID, sizes [3]uint32) error {
	for set, size := range sizes {
		for end := endOfRun(&w.choices, choiceKey(id, model.Set(set), size)); end > size; end-- {
			if err := w.choices.remove(choiceKey(id, model.Set(set), end-1)); err != nil {
				return err
			}
		}
	}
	return nil
}

// endOfRun returns the first index, from the key's on, that the map does not have.
func endOfRun[V comparable](m *mirror[bpf.CChoiceKey, V], key bpf.CChoiceKey) uint32 {
	for ; ; key.Index++ {
		if _, present := m.entries[key]; !present {
			return key.Index
		}
	}
}
