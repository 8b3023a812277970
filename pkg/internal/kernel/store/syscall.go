package store

import (
	"runtime"
	"structs"
	"unsafe"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// The eBPF library does not tell which BTF types a map has, and its batches need
// a Go type for each key and value. Migration works on plain bytes of any size, so it
// makes these two calls itself. Pointers are 64 bits on every supported architecture.

type mapInfo struct {
	_            structs.HostLayout
	_, id        uint32
	_            [14]uint32 // sizes, flags, name and offload device
	btfID        uint32
	btfKeyType   uint32
	btfValueType uint32
}

func readMapInfo(m *ebpf.Map) (mapInfo, error) {
	var info mapInfo
	attr := struct {
		_        structs.HostLayout
		fd, size uint32
		info     *mapInfo
	}{fd: descriptor(m), size: uint32(unsafe.Sizeof(info)), info: &info}
	err := bpf(m, unix.BPF_OBJ_GET_INFO_BY_FD, &attr)
	return info, err
}

// lookupBatch reads up to count entries from the position in from, which is nil
// at first, and writes the next position to next. ENOENT comes with the last ones.
func lookupBatch(m *ebpf.Map, from, next, keys, values []byte, count int, flags uint64) (int, error) {
	attr := struct {
		_                        structs.HostLayout
		from, next, keys, values *byte
		count, fd                uint32
		flags, _                 uint64
	}{
		from: unsafe.SliceData(from), next: unsafe.SliceData(next),
		keys: unsafe.SliceData(keys), values: unsafe.SliceData(values),
		count: uint32(count), fd: descriptor(m), flags: flags,
	}
	err := bpf(m, unix.BPF_MAP_LOOKUP_BATCH, &attr)
	return int(attr.count), err
}

func descriptor(m *ebpf.Map) uint32 { return uint32(m.FD()) }

func bpf[Attr any](m *ebpf.Map, command uintptr, attr *Attr) error {
	_, _, errno := unix.Syscall(unix.SYS_BPF, command, uintptr(unsafe.Pointer(attr)), unsafe.Sizeof(*attr))
	runtime.KeepAlive(m)
	if errno != 0 {
		return errno
	}
	return nil
}
