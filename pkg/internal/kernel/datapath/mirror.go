package datapath

import (
	"errors"
	"fmt"

	"github.com/cilium/ebpf"

	"github.com/sluice-proxy/sluice/internal/model"
)

// mirror is a kernel map and a copy of it, so that only changes cost a system call.
type mirror[K, V comparable] struct {
	name    string
	kernel  *ebpf.Map
	grow    grower
	entries map[K]V
	// inherited holds the keys that an earlier daemon wrote and this one has not.
	inherited map[K]struct{}
}

func (m *mirror[K, V]) open(w *Writer, name string) error {
	*m = mirror[K, V]{name: name, kernel: w.maps[name], grow: w.grow, entries: map[K]V{}, inherited: map[K]struct{}{}}
	return each(w.maps, name, func(key K, value V) {
		m.entries[key], m.inherited[key] = value, struct{}{}
	})
}

func (m *mirror[K, V]) set(key K, value V) error {
	old, present := m.entries[key]
	if !present {
		if err := m.reserve(1); err != nil {
			return err
		}
	}
	if !present || old != value {
		if err := m.write(key, value); err != nil {
			return err
		}
	}
	delete(m.inherited, key)
	return nil
}

// write is a function of its own because Put makes key and value escape to the heap. This way set allocates only when
// an entry changes.
func (m *mirror[K, V]) write(key K, value V) error {
	if err := m.kernel.Put(&key, &value); err != nil {
		return fmt.Errorf("write to map %s: %w", m.name, err)
	}
	m.entries[key] = value
	return nil
}

func (m *mirror[K, V]) remove(key K) error {
	if _, present := m.entries[key]; !present {
		return nil
	}
	doomed := key
	if err := m.kernel.Delete(&doomed); err != nil && !errors.Is(err, ebpf.ErrKeyNotExist) {
		return fmt.Errorf("delete from map %s: %w", m.name, err)
	}
	delete(m.entries, key)
	delete(m.inherited, key)
	return nil
}

// reserve makes room for more entries, growing the kernel's map if need be. It fails if even the full size is too
// small.
func (m *mirror[K, V]) reserve(more int) error {
	if fill := m.fill(); fill.Entries+more > fill.Capacity {
		return fmt.Errorf("%w: the node's table of %s is full (it holds %d)", model.ErrUnservable, m.name, fill.Capacity)
	}
	if len(m.entries)+more <= int(m.kernel.MaxEntries()) {
		return nil
	}
	grown, err := m.grow(m.name, len(m.entries)+more, m.copyTo)
	if err == nil {
		m.kernel = grown
	}
	return err
}

func (m *mirror[K, V]) copyTo(target *ebpf.Map) error {
	keys, values := make([]K, 0, len(m.entries)), make([]V, 0, len(m.entries))
	for key, value := range m.entries {
		keys, values = append(keys, key), append(values, value)
	}
	if len(keys) == 0 {
		return nil
	}
	_, err := target.BatchUpdate(keys, values, nil)
	return err
}

func (m *mirror[K, V]) fill() MapFill {
	return MapFill{Name: m.name, Entries: len(m.entries), Capacity: capacityOf(m.name, m.kernel)}
}

// prune removes what is still inherited.
func (m *mirror[K, V]) prune() error {
	for key := range m.inherited {
		if err := m.remove(key); err != nil {
			return err
		}
	}
	m.inherited = nil
	return nil
}

// each visits every entry of a map. An entry that changes meanwhile may be missed.
func each[K, V comparable](maps map[string]*ebpf.Map, name string, visit func(K, V)) error {
	const batchSize = 512
	keys, values := make([]K, batchSize), make([]V, batchSize)
	var cursor ebpf.MapBatchCursor
	for {
		count, err := maps[name].BatchLookup(&cursor, keys, values, nil)
		for i := range count {
			visit(keys[i], values[i])
		}
		switch {
		case errors.Is(err, ebpf.ErrKeyNotExist):
			return nil
		case err != nil:
			return fmt.Errorf("read map %s: %w", name, err)
		}
	}
}
