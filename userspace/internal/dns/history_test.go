package dns

import (
	"net/netip"
	"testing"
	"time"
)

func missBy(i int) event {
	return event{what: missed, client: netip.AddrFrom4([4]byte{10, byte(i >> 16), byte(i >> 8), byte(i)})}
}

// The seed is random, and no seed may make a quiet node forget.
func TestHistoryForgetsNothingWhileItHasRoom(t *testing.T) {
	const perSpan = 300
	h := newHistory()
	for span := range 100 {
		now := h.epoch.Add(time.Duration(span) * historySpan)
		for i := range perSpan {
			h.note(missBy(span*perSpan+i), now)
		}
		for i := range perSpan {
			if !h.has(missBy(span*perSpan+i), now) {
				t.Fatalf("event %d of span %d is forgotten", i, span)
			}
		}
	}
}

func TestAFullHistoryForgetsTheOldest(t *testing.T) {
	const events = 100_000
	h := newHistory()
	at := func(i int) time.Time { return h.epoch.Add(time.Duration(i) * time.Microsecond) }
	for i := range events {
		h.note(missBy(i), at(i))
	}
	for i := range 100 {
		if oldest, newest := h.has(missBy(i), at(events)), h.has(missBy(events-1-i), at(events)); oldest || !newest {
			t.Fatalf("%d from each end: it has the oldest %v and the newest %v", i, oldest, newest)
		}
	}
}
