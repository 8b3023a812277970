package conntrack

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
)

// DeleteTranslatedUDP removes the UDP entries that translate a frontend to an
// endpoint, and returns their number. kube-proxy leaves them behind, and a client
// that keeps sending keeps its entry for ever, wherever the endpoint has gone.
//
// It reads the whole table, in the caller's network namespace, and holds only the
// matches in memory. Other calls need not wait for it.
func (t *Table) DeleteTranslatedUDP(isFrontend func(netip.AddrPort) bool) (int, error) {
	if t.absent {
		return 0, nil
	}
	var stale []tuple
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_CTNETLINK<<8|nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP)
	request.AddData(&nl.Nfgenmsg{NfgenFamily: unix.AF_UNSPEC})
	err := request.ExecuteIter(unix.NETLINK_NETFILTER, 0, func(entry []byte) bool {
		attributes := entry[min(nl.SizeofNfgenmsg, len(entry)):]
		original, reply := parseTuple(find(attributes, nl.CTA_TUPLE_ORIG)), parseTuple(find(attributes, nl.CTA_TUPLE_REPLY))
		// An entry in a zone of its own is some other program's.
		if original.protocol == model.UDP && original.to != reply.from && find(attributes, nl.CTA_ZONE) == nil && isFrontend(original.to) {
			stale = append(stale, original)
		}
		return true
	})
	if err != nil && !errors.Is(err, nl.ErrDumpInterrupted) {
		return 0, fmt.Errorf("list conntrack entries: %w", err)
	}
	for i, entry := range stale {
		if err := t.Delete(model.UDP, entry.from, entry.to); err != nil {
			return i, err
		}
	}
	return len(stale), nil
}

type tuple struct {
	protocol model.Protocol
	from, to netip.AddrPort
}

// parseTuple returns the zero tuple for a protocol without ports.
func parseTuple(attributes []byte) tuple {
	addresses, ports := find(attributes, nl.CTA_TUPLE_IP), find(attributes, nl.CTA_TUPLE_PROTO)
	end := func(v4, v6, port uint16) netip.AddrPort {
		addr, ok := netip.AddrFromSlice(find(addresses, v4))
		if !ok {
			addr, _ = netip.AddrFromSlice(find(addresses, v6))
		}
		if number := find(ports, port); len(number) == 2 {
			return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(number))
		}
		return netip.AddrPort{}
	}
	protocol := find(ports, nl.CTA_PROTO_NUM)
	from := end(nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC, nl.CTA_PROTO_SRC_PORT)
	to := end(nl.CTA_IP_V4_DST, nl.CTA_IP_V6_DST, nl.CTA_PROTO_DST_PORT)
	if len(protocol) != 1 || !from.IsValid() || !to.IsValid() {
		return tuple{}
	}
	return tuple{protocol: model.Protocol(protocol[0]), from: from, to: to}
}

// find returns the value of the first attribute of a kind, or nil.
func find(attributes []byte, kind uint16) []byte {
	for len(attributes) >= unix.SizeofNlAttr {
		size := int(binary.NativeEndian.Uint16(attributes))
		if size < unix.SizeofNlAttr || size > len(attributes) {
			break
		}
		if binary.NativeEndian.Uint16(attributes[2:])&nl.NLA_TYPE_MASK == kind {
			return attributes[unix.SizeofNlAttr:size]
		}
		padded := (size + unix.NLA_ALIGNTO - 1) &^ (unix.NLA_ALIGNTO - 1)
		attributes = attributes[min(padded, len(attributes)):]
	}
	return nil
}
