package store

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/btf"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/netlab"
)

func TestMain(m *testing.M) {
	if dir := os.Getenv(churnVariable); dir != "" {
		churn(dir)
	}
	netlab.Main(m)
}

// The second layout reorders every field, widens some, drops one and adds one.
type (
	keyV1   struct{ Addr, Port uint32 }
	valueV1 struct {
		Lock           uint32
		Offset         int32
		Bytes, Dropped uint32
	}
	keyV2 struct {
		Port, Zone uint16
		Addr       uint32
	}
	valueV2 struct {
		Bytes       uint64
		Offset      int64
		Added, Lock uint32
	}
	prefixKey struct {
		Bits uint32
		Addr [4]byte
	}
)

func unsigned(size uint32) btf.Type { return &btf.Int{Name: "unsigned", Size: size} }
func signed(size uint32) btf.Type   { return &btf.Int{Name: "signed", Size: size, Encoding: btf.Signed} }

func spinLock() btf.Type {
	return &btf.Struct{Name: "bpf_spin_lock", Size: 4, Members: []btf.Member{{Name: "val", Type: unsigned(4)}}}
}

func member(name string, typ btf.Type) btf.Member { return btf.Member{Name: name, Type: typ} }

// packed lays the members out one after the other.
func packed(members ...btf.Member) *btf.Struct {
	var offset uint32
	for i := range members {
		members[i].Offset = btf.Bits(8 * offset)
		offset += sizeOf(members[i].Type)
	}
	return &btf.Struct{Name: "entry", Size: offset, Members: members}
}

func sizeOf(typ btf.Type) uint32 {
	size, _ := btf.Sizeof(typ)
	return uint32(size)
}

func mapSpec(kind ebpf.MapType, key, value btf.Type, capacity, flags uint32) *ebpf.MapSpec {
	return &ebpf.MapSpec{
		Type: kind, Key: key, Value: value, KeySize: sizeOf(key), ValueSize: sizeOf(value), MaxEntries: capacity,
		Flags: flags,
	}
}

func collection(capacity uint32, key, value, counter btf.Type) *ebpf.CollectionSpec {
	prefix := packed(member("bits", unsigned(4)), member("addr", &btf.Array{
		Index: unsigned(4), Type: unsigned(1), Nelems: 4,
	}))
	return &ebpf.CollectionSpec{Maps: map[string]*ebpf.MapSpec{
		"flows":    mapSpec(ebpf.Hash, key, value, capacity, unix.BPF_F_NO_PREALLOC),
		"pins":     mapSpec(ebpf.LRUHash, key, counter, capacity, 0),
		"ranges":   mapSpec(ebpf.LPMTrie, prefix, counter, capacity, unix.BPF_F_NO_PREALLOC),
		"links":    mapSpec(ebpf.Array, unsigned(4), counter, capacity, 0),
		"beat":     mapSpec(ebpf.Array, unsigned(4), counter, 1, unix.BPF_F_MMAPABLE),
		"counters": mapSpec(ebpf.PerCPUArray, unsigned(4), counter, 4, 0),
		"sockets":  mapSpec(ebpf.SockMap, unsigned(4), unsigned(8), capacity, 0),
		"constant": mapSpec(ebpf.Hash, unsigned(4), unsigned(4), 8, 0),
		".rodata":  mapSpec(ebpf.Array, unsigned(4), unsigned(4), 1, 0),
	}}
}

func firstLayout(capacity uint32) *ebpf.CollectionSpec {
	return collection(capacity,
		packed(member("addr", unsigned(4)), member("port", unsigned(4))),
		packed(member("lock", spinLock()), member("offset", signed(4)), member("bytes", unsigned(4)),
			member("dropped", unsigned(4))),
		unsigned(4))
}

func secondLayout(capacity uint32) *ebpf.CollectionSpec {
	return collection(capacity,
		packed(member("port", unsigned(2)), member("zone", unsigned(2)), member("addr", unsigned(4))),
		packed(member("bytes", unsigned(8)), member("offset", signed(8)), member("added", unsigned(4)),
			member("lock", spinLock())),
		unsigned(8))
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newDir(t *testing.T) string {
	t.Helper()
	bpffs := filepath.Join(t.TempDir(), "bpf")
	unmount, err := netlab.MountBPF(bpffs)
	check(t, err)
	t.Cleanup(unmount)
	dir, err := Dir(bpffs)
	check(t, err)
	return dir
}

func open(t *testing.T, dir string, spec *ebpf.CollectionSpec, version int) *Store {
	t.Helper()
	s, err := Open(dir, spec, version)
	check(t, err)
	t.Cleanup(func() { _ = s.Close() })
	return s
}

func commit(t *testing.T, s *Store) Report {
	t.Helper()
	report, err := s.Commit(nil)
	check(t, err)
	return report
}

func flowV1(i int) (keyV1, valueV1) {
	return keyV1{Addr: uint32(0x0a000000 + i), Port: uint32(i)}, valueV1{
		Offset: int32(-i), Bytes: uint32(1000 + i), Dropped: 7,
	}
}

func flowV2(i int) (keyV2, valueV2) {
	return keyV2{Addr: uint32(0x0a000000 + i), Port: uint16(i)}, valueV2{Offset: int64(-i), Bytes: uint64(1000 + i)}
}

// started commits the first layout with the given number of flows.
func started(t *testing.T, dir string, capacity uint32, flows int) *Store {
	t.Helper()
	s := open(t, dir, firstLayout(capacity), 1)
	commit(t, s)
	for i := range flows {
		check(t, s.maps["flows"].Put(flowV1(i)))
	}
	return s
}

func dump[K comparable, V any](t *testing.T, m *ebpf.Map) map[K]V {
	t.Helper()
	entries := map[K]V{}
	var key K
	var value V
	iterator := m.Iterate()
	for iterator.Next(&key, &value) {
		entries[key] = value
	}
	check(t, iterator.Err())
	return entries
}

func flows[K comparable, V any](flow func(int) (K, V), count int) map[K]V {
	entries := map[K]V{}
	for i := range count {
		key, value := flow(i)
		entries[key] = value
	}
	return entries
}

func prefixOf(i int) (key prefixKey) {
	binary.BigEndian.PutUint32(key.Addr[:], uint32(i)<<8)
	key.Bits = 24
	return key
}

// programUsing loads a program that refers to m, as an attached one would.
func programUsing(t *testing.T, m *ebpf.Map) *ebpf.Program {
	t.Helper()
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Type: ebpf.SchedCLS, Instructions: asm.Instructions{
		asm.LoadMapPtr(asm.R1, m.FD()), asm.Mov.Imm(asm.R0, 0), asm.Return(),
	}})
	check(t, err)
	t.Cleanup(func() { _ = program.Close() })
	return program
}

func pinnedNames(t *testing.T, dir string) []string {
	t.Helper()
	entries, err := os.ReadDir(filepath.Join(dir, mapsDir))
	check(t, err)
	var names []string
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}
