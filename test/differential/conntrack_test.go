package differential

import (
	"encoding/binary"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/test/lab"
)

// These come from the kernel's nf_conntrack_common.h and nfnetlink_conntrack.h.
const (
	statusSNAT         = 1 << 4
	statusDNAT         = 1 << 5
	attributeTupleZone = 3
)

type tuple struct {
	protocol            uint8
	source, destination netip.AddrPort
}

func (t tuple) reversed() tuple { return tuple{t.protocol, t.destination, t.source} }

// entry is one of conntrack's. The netlink package has such a type too, but leaves out the status.
type entry struct {
	original, reply         tuple
	status, mark            uint32
	originalZone, replyZone uint16
}

func flushConntrack(host *lab.Host) error {
	return host.Do(func() error { return netlink.ConntrackTableFlush(netlink.ConntrackTable) })
}

// dumpConntrack returns the host's TCP and UDP entries of both families.
func dumpConntrack(host *lab.Host) ([]entry, error) {
	var messages [][]byte
	err := host.Do(func() (err error) {
		request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_CTNETLINK<<8|nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP)
		request.AddData(&nl.Nfgenmsg{NfgenFamily: unix.AF_UNSPEC, Version: nl.NFNETLINK_V0})
		messages, err = request.Execute(unix.NETLINK_NETFILTER, 0)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("dump conntrack on %s: %w", host.Name(), err)
	}
	var entries []entry
	for _, message := range messages {
		all := parseAttributes(message[nl.SizeofNfgenmsg:])
		original, reply := all.nested(nl.CTA_TUPLE_ORIG), all.nested(nl.CTA_TUPLE_REPLY)
		e := entry{
			original: original.tuple(),
			reply:    reply.tuple(),
			status:   all.number(nl.CTA_STATUS),
			mark:     all.number(nl.CTA_MARK),
			// A zone is reported with the entry if it holds in both directions, and otherwise with one tuple.
			originalZone: uint16(all.number(nl.CTA_ZONE) | original.number(attributeTupleZone)),
			replyZone:    uint16(all.number(nl.CTA_ZONE) | reply.number(attributeTupleZone)),
		}
		if e.original.protocol == unix.IPPROTO_TCP || e.original.protocol == unix.IPPROTO_UDP {
			entries = append(entries, e)
		}
	}
	return entries, nil
}

// attributes are one level of a netlink message, by type.
type attributes map[uint16][]byte

func parseAttributes(data []byte) attributes {
	parsed := attributes{}
	for len(data) >= unix.SizeofNlAttr {
		length, kind := int(binary.NativeEndian.Uint16(data)), binary.NativeEndian.Uint16(data[2:])
		parsed[kind&nl.NLA_TYPE_MASK] = data[unix.SizeofNlAttr:length]
		padded := (length + unix.NLA_ALIGNTO - 1) &^ (unix.NLA_ALIGNTO - 1)
		data = data[min(padded, len(data)):]
	}
	return parsed
}

func (a attributes) nested(kind uint16) attributes { return parseAttributes(a[kind]) }

// number reads a big-endian attribute of up to four bytes. One that is absent is 0.
func (a attributes) number(kind uint16) uint32 {
	var value uint32
	for _, b := range a[kind] {
		value = value<<8 | uint32(b)
	}
	return value
}

func (a attributes) tuple() tuple {
	addresses, transport := a.nested(nl.CTA_TUPLE_IP), a.nested(nl.CTA_TUPLE_PROTO)
	end := func(ipv4, ipv6, port uint16) netip.AddrPort {
		address, ok := netip.AddrFromSlice(addresses[ipv4])
		if !ok {
			address, _ = netip.AddrFromSlice(addresses[ipv6])
		}
		return netip.AddrPortFrom(address, uint16(transport.number(port)))
	}
	return tuple{
		protocol:    uint8(transport.number(nl.CTA_PROTO_NUM)),
		source:      end(nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC, nl.CTA_PROTO_SRC_PORT),
		destination: end(nl.CTA_IP_V4_DST, nl.CTA_IP_V6_DST, nl.CTA_PROTO_DST_PORT),
	}
}
