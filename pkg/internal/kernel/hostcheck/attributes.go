package hostcheck

import (
	"bytes"
	"encoding/binary"
	"iter"

	"golang.org/x/sys/unix"
)

// attributes is a sequence of netlink attributes. Reading it copies nothing, since a node may have 100,000 rules.
type attributes []byte

// all yields the kind and the value of each attribute.
func (a attributes) all() iter.Seq2[uint16, attributes] {
	return func(yield func(uint16, attributes) bool) {
		for rest := a; len(rest) >= unix.SizeofNlAttr; {
			size := int(binary.NativeEndian.Uint16(rest))
			kind := binary.NativeEndian.Uint16(rest[2:]) &^ (unix.NLA_F_NESTED | unix.NLA_F_NET_BYTEORDER)
			if size < unix.SizeofNlAttr || size > len(rest) || !yield(kind, rest[unix.SizeofNlAttr:size]) {
				return
			}
			padded := (size + unix.NLA_ALIGNTO - 1) &^ (unix.NLA_ALIGNTO - 1)
			rest = rest[min(padded, len(rest)):]
		}
	}
}

// find returns the value of the first attribute of a kind, or nil.
func (a attributes) find(wanted uint16) attributes {
	for kind, value := range a.all() {
		if kind == wanted {
			return value
		}
	}
	return nil
}

func (a attributes) text(kind uint16) []byte { return cString(a.find(kind)) }

// noNumber is what number returns for a missing attribute. 0 would not do, as it is a valid key, hook and verdict.
const noNumber = 1<<32 - 1

func (a attributes) number(kind uint16) uint32 {
	if value := a.find(kind); len(value) == 4 {
		return binary.BigEndian.Uint32(value)
	}
	return noNumber
}

func cString(field []byte) []byte {
	text, _, _ := bytes.Cut(field, []byte{0})
	return text
}
