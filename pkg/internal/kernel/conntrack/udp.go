package conntrack

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
)

// DeleteUDP removes the UDP entries that stale reports, in both families and in every zone, and returns their number.
// A client that keeps sending would otherwise keep its entry for ever, wherever the endpoint has gone.
//
// The endpoint is the source of the replies, which is the frontend if the entry translates nothing. stale must not call
// DeleteUDP. Loosen and Delete need not wait for the walk.
func (t *Table) DeleteUDP(stale func(client, frontend, endpoint netip.AddrPort) bool) (deleted int, err error) {
	for _, family := range model.Families() {
		// A dump can miss entries if others are deleted while it runs, so the deletions come after it.
		var deletions []*nl.NetlinkRequest
		err := t.walkUDP(family, func(entry attributes) {
			original := parseTuple(entry.find(nl.CTA_TUPLE_ORIG))
			reply := parseTuple(entry.find(nl.CTA_TUPLE_REPLY))
			if original.isValid() && reply.isValid() && stale(original.from, original.to, reply.from) {
				deletions = append(deletions, deletionOf(family, entry))
			}
		})
		if err != nil {
			return deleted, fmt.Errorf("list conntrack's UDP entries: %w", err)
		}
		for _, deletion := range deletions {
			err := t.execute(deletion)
			switch {
			case err == nil:
				deleted++
			case !errors.Is(err, unix.ENOENT):
				return deleted, fmt.Errorf("delete a UDP entry of conntrack: %w", err)
			}
		}
	}
	return deleted, nil
}

// walkUDP lets the kernel leave out the other protocols. It can do that since Linux 5.8, for one family at a time.
func (t *Table) walkUDP(family model.Family, visit func(entry attributes)) error {
	const (
		filterKind    = 25     // CTA_FILTER
		originalFlags = 1      // CTA_FILTER_ORIG_FLAGS
		byProtocol    = 1 << 3 // CTA_FILTER_F_CTA_PROTO_NUM
	)
	filter := nl.NewRtAttr(unix.NLA_F_NESTED|filterKind, nil)
	filter.AddRtAttr(originalFlags, nl.Uint32Attr(byProtocol))
	original := nl.NewRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_ORIG, nil)
	ports := original.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_PROTO, nil)
	ports.AddRtAttr(nl.CTA_PROTO_NUM, nl.Uint8Attr(unix.IPPROTO_UDP))

	request := newRequest(nl.IPCTNL_MSG_CT_GET, unix.NLM_F_DUMP, family)
	request.AddData(filter)
	request.AddData(original)
	request.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_NETFILTER: t.dumps}
	return request.ExecuteIter(unix.NETLINK_NETFILTER, 0, func(message []byte) bool {
		visit(parseAttributes(message[nl.SizeofNfgenmsg:]))
		return true
	})
}

// deletionOf returns the request that deletes a dumped entry, by its tuple and zone. It includes CTA_ID, so that the
// kernel does not delete a newer entry with the same tuple.
func deletionOf(family model.Family, entry attributes) *nl.NetlinkRequest {
	request := newRequest(nl.IPCTNL_MSG_CT_DELETE, unix.NLM_F_ACK, family)
	for _, attribute := range entry {
		switch attribute.Attr.Type & nl.NLA_TYPE_MASK {
		case nl.CTA_TUPLE_ORIG, nl.CTA_ZONE, nl.CTA_ID:
			// Serializing copies the value, so that the request does not keep the dump's whole buffer alive.
			request.AddRawData(nl.NewRtAttr(int(attribute.Attr.Type), attribute.Value).Serialize())
		}
	}
	return request
}
