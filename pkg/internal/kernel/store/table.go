package store

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
	"golang.org/x/sys/unix"
)

// batchBytes is about how much one system call reads. A batch lookup fails unless it has room for a whole hash bucket,
// so it asks for batchAtLeast entries however large they are.
const (
	batchBytes    = 1 << 20
	batchAtLeast  = 64
	perCPUPadding = 8
)

// table is a map of any layout, read and written as bytes.
type table struct {
	*ebpf.Map
	key, value layout
	// A value is a number of copies, stride bytes apart: one, or one for each CPU.
	copies, stride int
}

// holdsData is false for maps of sockets, programs and events. Their entries
// cannot be copied, and their owner puts them back.
func holdsData(kind ebpf.MapType) bool {
	return isArray(kind) || isLRU(kind) || kind == ebpf.Hash || kind == ebpf.PerCPUHash || kind == ebpf.LPMTrie
}

func isArray(kind ebpf.MapType) bool { return kind == ebpf.Array || kind == ebpf.PerCPUArray }
func isLRU(kind ebpf.MapType) bool   { return kind == ebpf.LRUHash || kind == ebpf.LRUCPUHash }

func isPerCPU(kind ebpf.MapType) bool {
	return kind == ebpf.PerCPUArray || kind == ebpf.PerCPUHash || kind == ebpf.LRUCPUHash
}

// describe asks the kernel for the layout that m was made with.
func describe(m *ebpf.Map) (table, error) {
	key, value, err := typesOf(m)
	if err != nil {
		return table{}, fmt.Errorf("read BTF: %w", err)
	}
	t := table{Map: m, key: layoutOf(key, m.KeySize()), value: layoutOf(value, m.ValueSize()), copies: 1}
	t.stride = t.value.size
	if isPerCPU(m.Type()) {
		t.stride = (t.stride + perCPUPadding - 1) / perCPUPadding * perCPUPadding
		t.copies, err = ebpf.PossibleCPU()
	}
	return t, err
}

// typesOf returns nil types for a map that has no BTF.
func typesOf(m *ebpf.Map) (key, value btf.Type, err error) {
	info, err := readMapInfo(m)
	if err != nil || info.btfID == 0 {
		return nil, nil, err
	}
	handle, err := btf.NewHandleFromID(btf.ID(info.btfID))
	if err != nil {
		return nil, nil, err
	}
	defer func() { _ = handle.Close() }()
	spec, err := handle.Spec(nil)
	if err != nil {
		return nil, nil, err
	}
	key, keyErr := spec.TypeByID(btf.TypeID(info.btfKeyType))
	value, valueErr := spec.TypeByID(btf.TypeID(info.btfValueType))
	return key, value, errors.Join(keyErr, valueErr)
}

func (t table) valueBytes() int { return t.copies * t.stride }

// lockFlag returns BPF_F_LOCK for a value with a bpf_spin_lock, so that the kernel copies it under that lock and no
// program's write tears it.
func (t table) lockFlag() uint64 {
	if t.value.locked {
		return unix.BPF_F_LOCK
	}
	return 0
}

// each visits every entry, but for the slots of an array that are all zero. The
// slices are valid during the call. It reads in batches because a walk by key
// starts over whenever a program deletes the key in hand.
func (t table) each(visit func(key, value []byte) error) error {
	keySize, valueSize := t.key.size, t.valueBytes()
	count := min(max(batchBytes/(keySize+valueSize), batchAtLeast), int(t.MaxEntries()))
	keys, values := make([]byte, count*keySize), make([]byte, count*valueSize)
	var from []byte
	for {
		next := make([]byte, max(keySize, 4))
		n, err := lookupBatch(t.Map, from, next, keys, values, count, t.lockFlag())
		last := errors.Is(err, unix.ENOENT)
		if err != nil && !last {
			return fmt.Errorf("read entries: %w", err)
		}
		for i := range n {
			value := values[i*valueSize:][:valueSize]
			if isArray(t.Type()) && isZero(value) {
				continue
			}
			if err := visit(keys[i*keySize:][:keySize], value); err != nil {
				return err
			}
		}
		if last {
			return nil
		}
		from = next
	}
}

// get returns nil for a key that is absent.
func (t table) get(key []byte) ([]byte, error) {
	value, flags := make([]byte, t.valueBytes()), ebpf.MapLookupFlags(t.lockFlag())
	var err error
	if isPerCPU(t.Type()) {
		parts := make([][]byte, t.copies)
		err = t.LookupWithFlags(key, parts, flags)
		for cpu, part := range t.split(value) {
			copy(part, parts[cpu])
		}
	} else {
		err = t.LookupWithFlags(key, &value, flags)
	}
	if errors.Is(err, ebpf.ErrKeyNotExist) {
		return nil, nil
	}
	return value, err
}

func (t table) put(key, value []byte, flags uint64) error {
	if isPerCPU(t.Type()) {
		return t.Update(key, t.split(value), ebpf.MapUpdateFlags(flags))
	}
	return t.Update(key, value, ebpf.MapUpdateFlags(flags|t.lockFlag()))
}

// split returns each CPU's part of a value.
func (t table) split(value []byte) [][]byte {
	parts := make([][]byte, t.copies)
	for cpu := range parts {
		parts[cpu] = value[cpu*t.stride:][:t.value.size]
	}
	return parts
}

// insert fails with EEXIST for a key that has a value, which in an array means
// any but zero.
func (t table) insert(key, value []byte) error {
	if !isArray(t.Type()) {
		return t.put(key, value, unix.BPF_NOEXIST)
	}
	present, err := t.get(key)
	if err != nil {
		return err
	}
	if !isZero(present) {
		return unix.EEXIST
	}
	return t.put(key, value, unix.BPF_ANY)
}

func (t table) remove(key []byte) error {
	if isArray(t.Type()) {
		return t.put(key, make([]byte, t.valueBytes()), unix.BPF_ANY)
	}
	return t.Delete(key)
}

func countEntries(m *ebpf.Map) (int, error) {
	if !holdsData(m.Type()) {
		return 0, nil
	}
	t, err := describe(m)
	if err != nil {
		return 0, err
	}
	entries := 0
	err = t.each(func(_, _ []byte) error {
		entries++
		return nil
	})
	return entries, err
}

func isZero(data []byte) bool {
	return !slices.ContainsFunc(data, func(b byte) bool { return b != 0 })
}
