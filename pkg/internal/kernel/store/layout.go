package store

import (
	"slices"
	"strconv"

	"github.com/cilium/ebpf/btf"
)

// layout is a key or a value, flattened to its numbers.
type layout struct {
	size int
	// fields is nil when the map has no BTF.
	fields []field
	locked bool
}

// field is one number. Its path is like ".client.addr[3]", and it is measured
// in bits, counted as on a little-endian machine.
type field struct {
	path          string
	offset, width int
	signed        bool
}

func layoutOf(typ btf.Type, size uint32) layout {
	l := layout{size: int(size)}
	if typ != nil {
		l.add(typ, "", 0, 0)
	}
	return l
}

// add flattens typ. The width is that of a bit field, or else 0.
func (l *layout) add(typ btf.Type, path string, offset, width int) {
	size, _ := btf.Sizeof(typ) // a type without a size has no fields either
	if width == 0 {
		width = 8 * size
	}
	switch typ := btf.UnderlyingType(typ).(type) {
	case *btf.Struct:
		if typ.Name == "bpf_spin_lock" {
			l.locked = true
			return
		}
		l.addMembers(typ.Members, path, offset)
	case *btf.Union:
		l.addMembers(typ.Members, path, offset)
	case *btf.Array:
		for i := range int(typ.Nelems) {
			l.add(typ.Type, path+"["+strconv.Itoa(i)+"]", offset+i*width/int(typ.Nelems), 0)
		}
	case *btf.Int:
		l.addNumber(field{path, offset, width, typ.Encoding == btf.Signed})
	case *btf.Enum:
		l.addNumber(field{path, offset, width, typ.Signed})
	}
}

func (l *layout) addMembers(members []btf.Member, path string, offset int) {
	for _, member := range members {
		memberPath := path
		if member.Name != "" {
			memberPath += "." + member.Name
		}
		l.add(member.Type, memberPath, offset+int(member.Offset), int(member.BitfieldSize))
	}
}

// addNumber splits an __int128 in two.
func (l *layout) addNumber(f field) {
	if f.width > 64 {
		l.fields = append(l.fields, field{f.path + ".low", f.offset, 64, false})
		f.offset, f.width = f.offset+64, f.width-64
	}
	l.fields = append(l.fields, f)
}

// matches goes by size alone where either side has no BTF.
func (l layout) matches(other layout) bool {
	if l.fields == nil || other.fields == nil {
		return l.size == other.size
	}
	return l.size == other.size && l.locked == other.locked && slices.Equal(l.fields, other.fields)
}

// read returns the field's value, with its sign extended.
func (f field) read(data []byte) uint64 {
	var value uint64
	for done := 0; done < f.width; {
		at := f.offset + done
		value |= uint64(data[at/8]>>(at%8)) << done
		done += 8 - at%8
	}
	return f.clip(value)
}

// write stores as much of value as fits.
func (f field) write(data []byte, value uint64) {
	for done := 0; done < f.width; {
		at := f.offset + done
		bits := min(8-at%8, f.width-done)
		mask := byte(0xff) >> (8 - bits) << (at % 8)
		data[at/8] = data[at/8]&^mask | byte(value>>done)<<(at%8)&mask
		done += bits
	}
}

// clip returns what the field would give back after storing value.
func (f field) clip(value uint64) uint64 {
	spare := 64 - f.width
	if f.signed {
		return uint64(int64(value<<spare) >> spare)
	}
	return value << spare >> spare
}

// converter rewrites one layout as another.
type converter struct {
	verbatim bool
	moves    []move
}

type move struct{ from, to field }

func newConverter(from, to layout) converter {
	if from.matches(to) {
		return converter{verbatim: true}
	}
	old := make(map[string]field, len(from.fields))
	for _, f := range from.fields {
		old[f.path] = f
	}
	var c converter
	for _, f := range to.fields {
		if source, ok := old[f.path]; ok {
			c.moves = append(c.moves, move{source, f})
		}
	}
	return c
}

// convert fills out, which must be zero. It fails when the layouts have nothing
// in common, or a number does not fit in its new field.
func (c converter) convert(in, out []byte) bool {
	if c.verbatim {
		copy(out, in)
		return true
	}
	for _, m := range c.moves {
		value := m.from.read(in)
		if m.from.width != m.to.width && m.to.clip(value) != value {
			return false
		}
		m.to.write(out, value)
	}
	return len(c.moves) > 0
}
