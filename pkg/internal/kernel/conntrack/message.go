package conntrack

import (
	"encoding/binary"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
)

// message builds a ctnetlink request in a buffer that it reuses.
type message struct{ bytes []byte }

func (m *message) begin(operation uint16, addr netip.Addr) {
	var header [unix.NLMSG_HDRLEN + nl.SizeofNfgenmsg]byte
	binary.NativeEndian.PutUint16(header[4:], unix.NFNL_SUBSYS_CTNETLINK<<8|operation)
	binary.NativeEndian.PutUint16(header[6:], unix.NLM_F_REQUEST|unix.NLM_F_ACK)
	header[unix.NLMSG_HDRLEN] = unix.AF_INET6
	if model.FamilyOf(addr) == model.IPv4 {
		header[unix.NLMSG_HDRLEN] = unix.AF_INET
	}
	m.bytes = append(m.bytes[:0], header[:]...)
}

func (m *message) finish() []byte {
	binary.NativeEndian.PutUint32(m.bytes, uint32(len(m.bytes)))
	return m.bytes
}

func (m *message) attribute(kind uint16, value ...byte) {
	m.bytes = binary.NativeEndian.AppendUint16(m.bytes, uint16(unix.SizeofNlAttr+len(value)))
	m.bytes = binary.NativeEndian.AppendUint16(m.bytes, kind)
	m.bytes = append(m.bytes, value...)
	for len(m.bytes)%unix.NLA_ALIGNTO != 0 {
		m.bytes = append(m.bytes, 0)
	}
}

// open begins a nested attribute, and returns what close needs to end it.
func (m *message) open(kind uint16) (start int) {
	start = len(m.bytes)
	m.attribute(kind | unix.NLA_F_NESTED)
	return start
}

func (m *message) close(start int) {
	binary.NativeEndian.PutUint16(m.bytes[start:], uint16(len(m.bytes)-start))
}

func (m *message) tuple(protocol model.Protocol, from, to netip.AddrPort) {
	tuple := m.open(nl.CTA_TUPLE_ORIG)
	addresses := m.open(nl.CTA_TUPLE_IP)
	source, destination := from.Addr().As16(), to.Addr().As16()
	if model.FamilyOf(from.Addr()) == model.IPv4 {
		m.attribute(nl.CTA_IP_V4_SRC, source[12:]...)
		m.attribute(nl.CTA_IP_V4_DST, destination[12:]...)
	} else {
		m.attribute(nl.CTA_IP_V6_SRC, source[:]...)
		m.attribute(nl.CTA_IP_V6_DST, destination[:]...)
	}
	m.close(addresses)
	ports := m.open(nl.CTA_TUPLE_PROTO)
	m.attribute(nl.CTA_PROTO_NUM, byte(protocol))
	m.attribute(nl.CTA_PROTO_SRC_PORT, byte(from.Port()>>8), byte(from.Port()))
	m.attribute(nl.CTA_PROTO_DST_PORT, byte(to.Port()>>8), byte(to.Port()))
	m.close(ports)
	m.close(tuple)
}
