package dns

import (
	"encoding/binary"
	"hash/maphash"
	"net/netip"
	"sync"
	"time"
)

// historySpan is how long an event is remembered. It is longer than one of the relay's walks, and than the gap between
// two queries of a client's own walk.
const historySpan = walkTimeout + time.Second

// happening is something that became of a client's question.
type happening uint8

const (
	// missed: the client got an error or a reply without answers, so its resolver may try its next suffix.
	missed happening = iota
	// settled and gaveUp: a walk found a name, or failed.
	settled
	gaveUp
)

type event struct {
	what   happening
	client netip.Addr
	about  name
	qtype  uint16
}

// history remembers recent events across flows, since a resolver opens a new
// socket for each step of its walk. It has a fixed size, and a full bucket forgets
// its oldest event, which costs at most a few queries.
type history struct {
	seed  maphash.Seed
	epoch time.Time

	mu      sync.Mutex
	buckets [2048][8]historySlot
}

type historySlot struct {
	hash    uint64
	expires time.Duration
	// count is how often the event has been noted and not yet taken, so that parallel lookups of a name each find one.
	count int
}

func newHistory() *history { return &history{seed: maphash.MakeSeed(), epoch: time.Now()} }

func (h *history) note(e event, now time.Time) {
	h.mu.Lock()
	defer h.mu.Unlock()
	slot, hash, live := h.find(e, now)
	if !live {
		*slot = historySlot{hash: hash}
	}
	slot.count++
	slot.expires = now.Sub(h.epoch) + historySpan
}

func (h *history) has(e event, now time.Time) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	_, _, live := h.find(e, now)
	return live
}

// take is like has, and uses the event up.
func (h *history) take(e event, now time.Time) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	slot, _, live := h.find(e, now)
	if live {
		slot.count--
	}
	return live
}

// find returns the event's slot, or else the one to give it.
func (h *history) find(e event, now time.Time) (slot *historySlot, hash uint64, live bool) {
	var buffer [16 + 3 + maxNameSize]byte
	client := e.client.As16()
	key := append(append(buffer[:0], client[:]...), byte(e.what))
	hash = maphash.Bytes(h.seed, e.about.appendLower(binary.BigEndian.AppendUint16(key, e.qtype)))
	bucket := &h.buckets[hash%uint64(len(h.buckets))]
	oldest := &bucket[0]
	for i := range bucket {
		slot = &bucket[i]
		if slot.hash == hash {
			return slot, hash, slot.count > 0 && now.Sub(h.epoch) < slot.expires
		}
		if slot.expires < oldest.expires {
			oldest = slot
		}
	}
	return oldest, hash, false
}
