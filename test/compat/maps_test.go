package compat

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/test/lab"
)

// The golden file describes format 1, for the code that must read it. A later format may leave maps behind or migrate
// them, so today's layouts are free to differ. The upgrade tests check that what the maps held is kept.
func TestMapsOfFormat1(t *testing.T) {
	t.Parallel()
	node := lab.New(t, lab.Options{}).Node1
	released.start(t, node)
	dir := currentMaps(t, node)
	pins, err := os.ReadDir(dir)
	lab.Must(t, err)

	var seen facts
	for _, pin := range pins {
		if !pin.Type().IsRegular() {
			continue
		}
		m, err := ebpf.LoadPinnedMap(filepath.Join(dir, pin.Name()), nil)
		lab.Must(t, err)
		seen.addMap(t, pin.Name(), m)
		lab.Must(t, m.Close())
	}
	expectOfRelease(t, "maps-format-1.txt", seen)
}

// currentMaps returns the symbolic link to the directory of the node's pinned maps.
func currentMaps(t *testing.T, node *lab.Node) string {
	t.Helper()
	links, err := filepath.Glob(filepath.Join(node.BPFFS, "sluice", "*", "maps", "current"))
	if len(links) != 1 {
		t.Fatalf("the node has the states %v: %v", links, err)
	}
	return links[0]
}

func (f *facts) addMap(t *testing.T, name string, m *ebpf.Map) {
	t.Helper()
	f.add("%s: %s, flags %#x, key size %d, value size %d", name, m.Type(), m.Flags(), m.KeySize(), m.ValueSize())
	info := readMapInfo(t, m)
	if info.btfID == 0 {
		return
	}
	handle, err := btf.NewHandleFromID(info.btfID)
	lab.Must(t, err)
	defer handle.Close()
	spec, err := handle.Spec(nil)
	lab.Must(t, err)
	key, err := spec.TypeByID(info.keyType)
	lab.Must(t, err)
	value, err := spec.TypeByID(info.valueType)
	lab.Must(t, err)
	f.addField(name+": key", btf.Member{Type: key})
	f.addField(name+": value", btf.Member{Type: value})
}

// addField adds a field and all that it holds. The first element of an array stands for the others.
func (f *facts) addField(path string, field btf.Member) {
	place := fmt.Sprint("byte ", field.Offset.Bytes())
	if field.BitfieldSize > 0 {
		place = fmt.Sprintf("bits %d-%d", field.Offset, field.Offset+field.BitfieldSize-1)
	}
	f.add("%s at %s: %s", path, place, describeType(field.Type))

	var members []btf.Member
	switch typ := btf.UnderlyingType(field.Type).(type) {
	case *btf.Struct:
		members = typ.Members
	case *btf.Union:
		members = typ.Members
	case *btf.Array:
		if _, plain := btf.UnderlyingType(typ.Type).(*btf.Int); !plain {
			f.addField(path+"[0]", btf.Member{Type: typ.Type, Offset: field.Offset})
		}
	case *btf.Enum:
		for _, value := range typ.Values {
			f.add("enum %s: %s = %d", typ.Name, value.Name, value.Value)
		}
	}
	for _, member := range members {
		member.Offset += field.Offset
		if member.Name == "" {
			f.addField(path, member)
		} else {
			f.addField(path+"."+member.Name, member)
		}
	}
}

func describeType(typ btf.Type) string {
	size, _ := btf.Sizeof(typ) // void has no size
	switch underlying := btf.UnderlyingType(typ).(type) {
	case *btf.Array:
		return fmt.Sprintf("[%d]%s", underlying.Nelems, describeType(underlying.Type))
	case *btf.Struct:
		return fmt.Sprintf("struct %s(size %d)", underlying.Name, size)
	case *btf.Union:
		return fmt.Sprintf("union %s(size %d)", underlying.Name, size)
	case *btf.Enum:
		return fmt.Sprintf("enum %s(size %d)", underlying.Name, size)
	default:
		// A typedef's own name, such as __be16, tells the byte order too.
		return btf.QualifiedType(typ).TypeName()
	}
}

// mapInfo is the kernel's struct bpf_map_info. Package ebpf does not pass on the ids of a map's types.
type mapInfo struct {
	_                  [64]byte
	btfID              btf.ID
	keyType, valueType btf.TypeID
}

func readMapInfo(t *testing.T, m *ebpf.Map) *mapInfo {
	t.Helper()
	info := new(mapInfo)
	request := struct {
		fd, size uint32
		info     *mapInfo
	}{uint32(m.FD()), uint32(unsafe.Sizeof(*info)), info}
	_, _, errno := unix.Syscall(unix.SYS_BPF, unix.BPF_OBJ_GET_INFO_BY_FD,
		uintptr(unsafe.Pointer(&request)), unsafe.Sizeof(request))
	if errno != 0 {
		t.Fatalf("read the info of %s: %v", m, errno)
	}
	return info
}
