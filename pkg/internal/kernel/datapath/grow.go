package datapath

import (
	"fmt"

	"github.com/cilium/ebpf"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

// fullSizes are those of the maps that start small.
var fullSizes = map[string]uint32{
	bpf.CMapAddresses: 131072, bpf.CMapFrontends: 131072, bpf.CMapServices: 131072,
	bpf.CMapChoices: 262144, bpf.CMapMembers: 262144, bpf.CMapPins: 65536,
	bpf.CMapBalancings: 131072, bpf.CMapPages: 262144, bpf.CMapLoads: 131072,
}

// middleSize is enough for 10,000 Services, at a quarter of the memory or less.
const middleSize = 32768

// capacityOf returns the most that a map will ever hold.
func capacityOf(name string, m *ebpf.Map) int { return int(max(fullSizes[name], m.MaxEntries())) }

// A grower replaces a map by a larger one with room for at least entries. The programs switch to the new map once
// copyTo has filled it.
type grower func(name string, entries int, copyTo func(*ebpf.Map) error) (*ebpf.Map, error)

// grow is a grower, and runs under the Writer's lock.
func (d *Datapath) grow(name string, entries int, copyTo func(*ebpf.Map) error) (*ebpf.Map, error) {
	spec := d.specs[name].Copy()
	spec.MaxEntries = fullSizes[name]
	if entries <= middleSize {
		spec.MaxEntries = middleSize
	}
	grown, err := ebpf.NewMap(spec)
	if err == nil {
		err = copyTo(grown)
	}
	// Pin the new map, then put it in the holder, the one-entry map of maps through which the programs reach it. If
	// that last step fails, the next attempt replaces the pin.
	if err == nil {
		err = d.store.Replace(name, grown)
	}
	if err == nil {
		err = d.collection.Maps[name+"_holder"].Put(uint32(0), grown)
	}
	if err != nil {
		_ = grown.Close()
		return nil, fmt.Errorf("enlarge map %s: %w", name, err)
	}
	d.maps[name] = grown
	return grown, nil
}

// growAtFirstUse gives its full size to a map that eBPF fills, when the first Service needs it.
func (w *Writer) growAtFirstUse(name string) error {
	if w.maps[name].MaxEntries() >= fullSizes[name] {
		return nil
	}
	_, err := w.grow(name, int(fullSizes[name]), func(*ebpf.Map) error { return nil })
	return err
}
