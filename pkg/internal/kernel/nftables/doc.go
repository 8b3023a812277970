// Package nftables owns the table "inet sluice", which makes conntrack translate the flows of Services.
//
// The first packet of a flow says in skb->priority what is to become of it, and the table carries that out: a DNAT to
// the endpoint with that number, a refusal or a drop. Where no eBPF program has seen the packet, as with the node's own
// clients, the table draws the endpoint itself. It also decides which flows are masqueraded.
//
// The rules do not depend on the Services, which are elements of plain hash sets and maps. Verdict maps would make the
// kernel validate the whole table at each change. All base chains are of type nat, so only a flow's first packet runs
// through them. No packet mark, conntrack mark or label is used, and so none can clash with another program's.
//
// The table acts only while a marker route exists: see marker.go.
package nftables
