package tcp

import (
	"net/netip"
	"sync"
	"time"

	"github.com/sluice-proxy/sluice/userspace/internal/gate"
)

const (
	// The lane closes with room to spare, for the handshakes that are under way
	// and for localhost NodePorts, which cannot go direct.
	closePercent  = 80
	reopenPercent = 70
	// shortageTime keeps the lane closed after the kernel denied a resource.
	shortageTime = time.Second
)

// quota shares out the connections that the descriptor limit allows. It is safe
// for concurrent use.
type quota struct {
	capacity int
	gate     *gate.Gate

	mu         sync.Mutex
	used       int
	byClient   map[netip.Addr]int
	full       bool
	shortUntil time.Time
}

func newQuota(capacity int, gate *gate.Gate) *quota {
	return &quota{capacity: capacity, gate: gate, byClient: map[netip.Addr]int{}}
}

// hasRoom reports whether another connection fits.
func (q *quota) hasRoom() bool { return q.inUse() < q.capacity }

// take counts a connection, and reports whether the client is within its share.
func (q *quota) take(client netip.Addr) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.used++
	q.byClient[client]++
	if !q.full && q.used*100 >= q.capacity*closePercent {
		q.setFull(true)
	}
	return q.byClient[client] <= q.capacity/2
}

func (q *quota) give(client netip.Addr) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.used--
	if count := q.byClient[client]; count > 1 {
		q.byClient[client] = count - 1
	} else {
		delete(q.byClient, client)
	}
}

// shortage closes the lane for a while, because the kernel ran out of something
// before the quota did.
func (q *quota) shortage(now time.Time) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.shortUntil = now.Add(shortageTime)
	q.setFull(true)
}

// review reopens the lane once there is room.
func (q *quota) review(now time.Time) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.full && q.used*100 <= q.capacity*reopenPercent && now.After(q.shortUntil) {
		q.setFull(false)
	}
}

func (q *quota) setFull(full bool) {
	q.full = full
	q.gate.SetFull(full)
}

func (q *quota) inUse() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.used
}
