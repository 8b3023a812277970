package nftables

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
)

// datatype says how a Go value becomes a set's key or value. Each field of a concatenation is padded to four bytes.
type datatype[T comparable] struct {
	// id and display mean nothing to the kernel. They tell the nft tool how to print the set.
	id      uint32
	display display
	encode  func([]byte, T) []byte
}

func (d datatype[T]) size() uint32 {
	var zero T
	return uint32(len(d.encode(nil, zero)))
}

func (d datatype[T]) write(b *batch, kind uint16, value T) {
	outer := b.nest(kind)
	inner := b.open(unix.NFTA_DATA_VALUE)
	b.bytes = d.encode(b.bytes, value)
	b.close(inner)
	b.close(outer)
}

// The nft tool's numbers for its types.
const (
	typeInteger  = 4
	typeIPv4     = 7
	typeIPv6     = 8
	typeProtocol = 12
	typePort     = 13
	typePriority = 23
)

func concatenation(types ...uint32) (id uint32) {
	for _, part := range types {
		id = id<<6 | part
	}
	return id
}

// ip is an address of either family. Unlike netip.Addr it has no pointer, so the garbage collector skips the sets.
type ip [16]byte

// target is a frontend or, without a protocol, an endpoint.
type target struct {
	ip       ip
	port     uint16
	protocol model.Protocol
}

func targetOf(protocol model.Protocol, addr netip.AddrPort) target {
	return target{ip: addr.Addr().As16(), port: addr.Port(), protocol: protocol}
}

// choice is a key of the map "choices": a pool's tag and a position in that pool.
type choice struct{ tag, index uint32 }

func appendPort(b []byte, port uint16) []byte {
	return append(binary.BigEndian.AppendUint16(b, port), 0, 0)
}

func priorityType() datatype[uint32] {
	encode := binary.NativeEndian.AppendUint32
	return datatype[uint32]{id: typePriority, display: display{hostOrder: true}, encode: encode}
}

func choiceType() datatype[choice] {
	return datatype[choice]{
		id:      concatenation(typePriority, typeInteger),
		display: display{expression: choiceExpression(), hostOrder: true},
		encode: func(b []byte, c choice) []byte {
			return binary.NativeEndian.AppendUint32(binary.NativeEndian.AppendUint32(b, c.tag), c.index)
		},
	}
}

func protocolType() datatype[model.Protocol] {
	encode := func(b []byte, protocol model.Protocol) []byte { return append(b, byte(protocol)) }
	return datatype[model.Protocol]{id: typeProtocol, encode: encode}
}

func nodePortType() datatype[target] {
	encode := func(b []byte, t target) []byte { return appendPort(append(b, byte(t.protocol), 0, 0, 0), t.port) }
	return datatype[target]{id: concatenation(typeProtocol, typePort), encode: encode}
}

func (f *family) appendIP(b []byte, addr ip) []byte {
	return append(b, addr[len(addr)-int(f.size):]...)
}

func (f *family) addressType() datatype[ip] { return datatype[ip]{id: f.typeID, encode: f.appendIP} }

// pairType encodes an address as the key "address . address". A rule cannot compare a packet's source with its
// destination, so it looks the pair up in a set instead.
func (f *family) pairType() datatype[ip] {
	encode := func(b []byte, addr ip) []byte { return f.appendIP(f.appendIP(b, addr), addr) }
	return datatype[ip]{id: concatenation(f.typeID, f.typeID), encode: encode}
}

func (f *family) endpointType() datatype[target] {
	encode := func(b []byte, t target) []byte { return appendPort(f.appendIP(b, t.ip), t.port) }
	return datatype[target]{id: concatenation(f.typeID, typePort), encode: encode}
}

func (f *family) frontendType() datatype[target] {
	rest := nodePortType().encode
	encode := func(b []byte, t target) []byte { return rest(f.appendIP(b, t.ip), t) }
	return datatype[target]{id: concatenation(f.typeID, typeProtocol, typePort), encode: encode}
}

// display is what the nft tool keeps in a set's user data about its key or value.
type display struct {
	hostOrder bool
	// expression is set where the type has no name, and must be declared with "typeof".
	expression []byte
}

// record is one entry of user data: a kind, a length and a value.
func record(kind byte, parts ...[]byte) []byte {
	value := slices.Concat(parts...)
	return append([]byte{kind, byte(len(value))}, value...)
}

func numberRecord(kind byte, value uint32) []byte { return record(kind, hostOrder(value)) }

func hostOrder(value uint32) []byte { return binary.NativeEndian.AppendUint32(nil, value) }

// expressionRecords describes an expression by the nft tool's number for its kind, and its fields.
func expressionRecords(kind uint32, fields ...[]byte) []byte {
	return slices.Concat(numberRecord(0, kind), record(1, fields...))
}

const expressionMeta, expressionConcat, expressionNumgen = 9, 13, 23

func priorityExpression() []byte {
	return expressionRecords(expressionMeta, numberRecord(0, unix.NFT_META_PRIORITY))
}

// choiceExpression stands for "meta priority . numgen random mod 1".
func choiceExpression() []byte {
	random := expressionRecords(expressionNumgen,
		numberRecord(0, unix.NFT_NG_RANDOM), numberRecord(1, 1), numberRecord(2, 0))
	return expressionRecords(expressionConcat, record(0, priorityExpression()), record(1, random))
}

func setUserData(key, value display) []byte {
	const keyOrder, valueOrder, keyExpression, valueExpression = 0, 1, 3, 4
	order := map[bool]uint32{true: 1, false: 2}
	data := numberRecord(keyOrder, order[key.hostOrder])
	data = append(data, numberRecord(valueOrder, order[value.hostOrder])...)
	if key.expression != nil {
		// The one map with such a key has priorities for values, and nft wants "typeof" for both or for neither.
		data = slices.Concat(data, record(keyExpression, key.expression), record(valueExpression, priorityExpression()))
	}
	return data
}

func commentUserData(comment string) []byte { return record(0, []byte(comment), []byte{0}) }
