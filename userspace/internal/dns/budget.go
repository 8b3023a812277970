package dns

import (
	"hash/maphash"
	"net/netip"
	"sync/atomic"
)

// Bounds on pending queries. With one endpoint dead a query is pending for a
// quarter of a second, so one client can keep up 8,000 a second.
const (
	maxPending          = 16384
	maxPendingOfClient  = 2048
	maxPendingOfSession = 512
)

// budget bounds the pending queries of the node and of each client. Clients are
// hashed to shares, so a spray of addresses costs no memory.
type budget struct {
	total  atomic.Int32
	shares [1024]atomic.Int32
}

var shareSeed = maphash.MakeSeed()

func (b *budget) shareOf(client netip.Addr) *atomic.Int32 {
	return &b.shares[maphash.Comparable(shareSeed, client.As16())%uint64(len(b.shares))]
}

func (b *budget) take(share *atomic.Int32) bool {
	ofNode, ofClient := b.total.Add(1), share.Add(1)
	if ofNode > maxPending || ofClient > maxPendingOfClient {
		b.release(share)
		return false
	}
	return true
}

func (b *budget) release(share *atomic.Int32) {
	b.total.Add(-1)
	share.Add(-1)
}
