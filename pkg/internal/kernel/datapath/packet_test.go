package datapath

import (
	"encoding/binary"
	"hash/crc32"
	"net/netip"
	"slices"

	"github.com/sluice-proxy/sluice/internal/model"
)

// This file builds packets from scratch, so that the tests can compare what eBPF
// edits with what a sender would have made. It shares no code with the product.

var be = binary.BigEndian

const (
	fin, syn, rst, ack = 0x01, 0x02, 0x04, 0x10
	sctpInit, sctpData = 1, 0
)

func internetChecksum(parts ...[]byte) uint16 {
	var sum uint32
	for i, b := range slices.Concat(parts...) {
		sum += uint32(b) << (8 * (1 - i%2))
	}
	for sum > 0xffff {
		sum = sum>>16 + sum&0xffff
	}
	return ^uint16(sum)
}

func pseudoHeader(protocol byte, from, to netip.Addr, length int) []byte {
	return be.AppendUint16(slices.Concat(from.AsSlice(), to.AsSlice(), []byte{0, protocol}), uint16(length))
}

type packet struct {
	protocol model.Protocol
	from, to netip.AddrPort
	// extension is a number of 8-byte IPv4 options or IPv6 destination options.
	extension int
	payload   []byte
	// unsummed leaves the checksum of UDP or SCTP at zero.
	unsummed bool

	seq, ack uint32
	flags    byte
	window   uint16
	options  []byte
}

func (p packet) between(from, to netip.AddrPort) packet {
	p.from, p.to = from, to
	return p
}

func (p packet) transport() []byte {
	b := be.AppendUint16(be.AppendUint16(nil, p.from.Port()), p.to.Port())
	sumAt := 6
	switch p.protocol {
	case model.SCTP:
		b = append(append(be.AppendUint32(b, p.seq), 0, 0, 0, 0, p.flags, 0, 0, 4), p.payload...)
		if !p.unsummed {
			binary.LittleEndian.PutUint32(b[8:], crc32.Checksum(b, crc32.MakeTable(crc32.Castagnoli)))
		}
		return b
	case model.UDP:
		b = append(be.AppendUint16(b, uint16(8+len(p.payload))), 0, 0)
	case model.TCP:
		options := append(slices.Clone(p.options), make([]byte, -len(p.options)&3)...)
		b = append(be.AppendUint32(be.AppendUint32(b, p.seq), p.ack), byte(20+len(options))<<2, p.flags)
		b, sumAt = append(be.AppendUint32(be.AppendUint16(b, p.window), 0), options...), 16
	}
	b = append(b, p.payload...)
	sum := internetChecksum(pseudoHeader(byte(p.protocol), p.from.Addr(), p.to.Addr(), len(b)), b)
	if sum == 0 && p.protocol == model.UDP {
		sum = 0xffff
	}
	if !p.unsummed {
		be.PutUint16(b[sumAt:], sum)
	}
	return b
}

// fragment says which part of a datagram an IP packet holds.
type fragment struct {
	id, offset int
	more       bool
}

func ipPacket(protocol byte, from, to netip.Addr, extension int, part *fragment, body []byte) []byte {
	if from.Is4() {
		header := []byte{byte(0x45 + 2*extension), 0, 0, 0, 0, 0, 0, 0, 64, protocol, 0, 0}
		header = slices.Concat(header, from.AsSlice(), to.AsSlice(), slices.Repeat([]byte{1}, 8*extension))
		be.PutUint16(header[2:], uint16(len(header)+len(body)))
		if part != nil {
			be.PutUint32(header[4:], uint32(part.id<<16|count(part.more)<<13|part.offset/8))
		}
		sumIPv4(header)
		return append(header, body...)
	}
	if part != nil {
		header := be.AppendUint16([]byte{protocol, 0}, uint16(part.offset|count(part.more)))
		body, protocol = append(be.AppendUint32(header, uint32(part.id)), body...), 44
	}
	for range extension {
		body, protocol = append([]byte{protocol, 0, 1, 4, 0, 0, 0, 0}, body...), 60
	}
	header := append(be.AppendUint16([]byte{0x60, 0, 0, 0}, uint16(len(body))), protocol, 64)
	return slices.Concat(header, from.AsSlice(), to.AsSlice(), body)
}

const ethernetSize = 14

func frameOf(ip []byte) []byte {
	kind := map[byte]uint16{4: 0x0800, 6: 0x86dd}[ip[0]>>4]
	return append(be.AppendUint16(make([]byte, 12), kind), ip...)
}

func (p packet) frame() []byte {
	return frameOf(ipPacket(byte(p.protocol), p.from.Addr(), p.to.Addr(), p.extension, nil, p.transport()))
}

// routed is the packet's frame after one router.
func (p packet) routed() []byte {
	const ttlAt, hopLimitAt = 8, 7
	frame := p.frame()
	if ip := frame[ethernetSize:]; p.from.Addr().Is6() {
		ip[hopLimitAt]--
	} else {
		ip[ttlAt]--
		sumIPv4(ip)
	}
	return frame
}

func sumIPv4(ip []byte) {
	be.PutUint16(ip[10:], 0)
	be.PutUint16(ip[10:], internetChecksum(ip[:4*(ip[0]&0xf)]))
}

func (p packet) fragments(id, size int) (frames [][]byte) {
	whole := p.transport()
	for offset := 0; offset < len(whole); offset += size {
		end := min(offset+size, len(whole))
		part := &fragment{id, offset, end < len(whole)}
		ip := ipPacket(byte(p.protocol), p.from.Addr(), p.to.Addr(), 0, part, whole[offset:end])
		frames = append(frames, frameOf(ip))
	}
	return frames
}

// unreachable is an error about the packet. It quotes eight bytes of the transport header.
func (p packet) unreachable(reporter netip.Addr) []byte {
	whole := p.transport()
	quote := ipPacket(byte(p.protocol), p.from.Addr(), p.to.Addr(), 0, nil, whole)
	quote = quote[:len(quote)-len(whole)+8]
	protocol, message, pseudo := byte(1), append([]byte{3, 3, 0, 0, 0, 0, 0, 0}, quote...), []byte(nil)
	if reporter.Is6() {
		protocol, message[0], message[1] = 58, 1, 4
		pseudo = pseudoHeader(protocol, reporter, p.from.Addr(), len(message))
	}
	be.PutUint16(message[2:], internetChecksum(pseudo, message))
	return frameOf(ipPacket(protocol, reporter, p.from.Addr(), 0, nil, message))
}
