package conntrack

import (
	"encoding/binary"
	"net/netip"
	"syscall"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
)

// tuple is one direction of a flow.
type tuple struct {
	protocol model.Protocol
	from, to netip.AddrPort
}

func (t tuple) isValid() bool {
	return t.from.IsValid() && t.to.IsValid() && model.FamilyOf(t.from.Addr()) == model.FamilyOf(t.to.Addr())
}

// attribute encodes the tuple as an entry's original one.
func (t tuple) attribute() *nl.RtAttr {
	source, destination := nl.CTA_IP_V6_SRC, nl.CTA_IP_V6_DST
	if model.FamilyOf(t.from.Addr()) == model.IPv4 {
		source, destination = nl.CTA_IP_V4_SRC, nl.CTA_IP_V4_DST
	}
	original := nl.NewRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_ORIG, nil)
	addresses := original.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_IP, nil)
	addresses.AddRtAttr(source, t.from.Addr().Unmap().AsSlice())
	addresses.AddRtAttr(destination, t.to.Addr().Unmap().AsSlice())
	ports := original.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_PROTO, nil)
	ports.AddRtAttr(nl.CTA_PROTO_NUM, nl.Uint8Attr(uint8(t.protocol)))
	ports.AddRtAttr(nl.CTA_PROTO_SRC_PORT, nl.BEUint16Attr(t.from.Port()))
	ports.AddRtAttr(nl.CTA_PROTO_DST_PORT, nl.BEUint16Attr(t.to.Port()))
	return original
}

// parseTuple returns a tuple that is not valid if a part is missing, as the ports are for ICMP.
func parseTuple(encoded []byte) tuple {
	parts := parseAttributes(encoded)
	addresses := parseAttributes(parts.find(nl.CTA_TUPLE_IP))
	ports := parseAttributes(parts.find(nl.CTA_TUPLE_PROTO))
	protocol := ports.find(nl.CTA_PROTO_NUM)
	if len(protocol) != 1 {
		return tuple{}
	}
	source, destination := addresses.find(nl.CTA_IP_V4_SRC), addresses.find(nl.CTA_IP_V4_DST)
	if source == nil {
		source, destination = addresses.find(nl.CTA_IP_V6_SRC), addresses.find(nl.CTA_IP_V6_DST)
	}
	return tuple{
		protocol: model.Protocol(protocol[0]),
		from:     parseAddrPort(source, ports.find(nl.CTA_PROTO_SRC_PORT)),
		to:       parseAddrPort(destination, ports.find(nl.CTA_PROTO_DST_PORT)),
	}
}

func parseAddrPort(address, port []byte) netip.AddrPort {
	addr, ok := netip.AddrFromSlice(address)
	if !ok || len(port) != 2 {
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(port))
}

type attributes []syscall.NetlinkRouteAttr

// parseAttributes returns none if they are malformed.
func parseAttributes(encoded []byte) attributes {
	// The library would step past the end of a last attribute that lacks its padding.
	if len(encoded)%unix.NLA_ALIGNTO != 0 {
		return nil
	}
	parsed, _ := nl.ParseRouteAttr(encoded)
	return parsed
}

// find returns the value of the first attribute of a kind, or nil.
func (a attributes) find(kind uint16) []byte {
	for _, attribute := range a {
		if attribute.Attr.Type&nl.NLA_TYPE_MASK == kind {
			return attribute.Value
		}
	}
	return nil
}
