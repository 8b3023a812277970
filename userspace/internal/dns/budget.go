package dns

import (
	"hash/maphash"
	"net/netip"
	"sync/atomic"
)

// Bounds on pending queries. With one endpoint dead, a query is pending for the quarter of a second until its hedge, so
// the bound for one client still allows 8,000 queries a second.
const (
	maxPending          = 16384
	maxPendingOfClient  = 2048
	maxPendingOfSession = 512
)

// A client earns a hedge with every twelve questions that it sends, and can save two: one for A and one for AAAA.
const (
	questionsPerHedge = 12
	savedHedges       = 2
)

// budget bounds the pending queries of the node and of each client. Clients are hashed to a fixed number of shares, so
// a flood from forged source addresses costs no memory.
type budget struct {
	total  atomic.Int32
	shares [1024]share
}

type share struct {
	pending atomic.Int32
	// debt is how many more questions it takes to pay for the hedges so far.
	debt atomic.Int32
}

var shareSeed = maphash.MakeSeed()

func (b *budget) shareOf(client netip.Addr) *share {
	return &b.shares[maphash.Comparable(shareSeed, client.As16())%uint64(len(b.shares))]
}

func (b *budget) take(s *share) bool {
	ofNode, ofClient := b.total.Add(1), s.pending.Add(1)
	if ofNode > maxPending || ofClient > maxPendingOfClient {
		b.release(s)
		return false
	}
	return true
}

func (b *budget) release(s *share) {
	b.total.Add(-1)
	s.pending.Add(-1)
}

func (s *share) affordsHedge() bool { return s.debt.Load() <= (savedHedges-1)*questionsPerHedge }

func (s *share) payForHedge() { s.debt.Add(questionsPerHedge) }

func (s *share) earnHedges() { s.repay(1) }

func (s *share) refundHedges(count int32) { s.repay(count * questionsPerHedge) }

// repay may lose a race with another loop, which costs or gains one hedge at most.
func (s *share) repay(questions int32) {
	if debt := s.debt.Load(); debt > 0 {
		s.debt.CompareAndSwap(debt, max(debt-questions, 0))
	}
}
