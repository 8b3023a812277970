package poll

import (
	"container/heap"
	"time"
)

// Alarm is told when its timer is due.
type Alarm interface {
	Due()
}

// AlarmFunc adapts a function to an Alarm.
type AlarmFunc func()

// Due calls f.
func (f AlarmFunc) Due() { f() }

// Timer rings an alarm once for each time that it is set. It must not be copied
// while set.
type Timer struct {
	Alarm Alarm
	at    time.Time
	place int // the index in the heap plus one, or 0
}

// IsSet reports whether the timer has yet to ring.
func (t *Timer) IsSet() bool { return t.place != 0 }

// When returns the time that it was last set to.
func (t *Timer) When() time.Time { return t.at }

// Timers holds the timers that are set. The zero value is empty.
type Timers struct{ heap timerHeap }

// Set sets the timer, in place of any earlier setting.
func (s *Timers) Set(timer *Timer, at time.Time) {
	timer.at = at
	if timer.IsSet() {
		heap.Fix(&s.heap, timer.place-1)
	} else {
		heap.Push(&s.heap, timer)
	}
}

// Cancel unsets the timer.
func (s *Timers) Cancel(timer *Timer) {
	if timer.IsSet() {
		heap.Remove(&s.heap, timer.place-1)
	}
}

// Next returns when the first timer is due, or the zero time.
func (s *Timers) Next() time.Time {
	if len(s.heap) == 0 {
		return time.Time{}
	}
	return s.heap[0].at
}

// Ring rings the timers that are due, in order.
func (s *Timers) Ring(now time.Time) {
	for len(s.heap) > 0 && !s.heap[0].at.After(now) {
		timer := s.heap[0]
		s.Cancel(timer)
		timer.Alarm.Due()
	}
}

// At sets the timer, in place of any earlier setting. It never rings within the
// same turn of the loop as an alarm that sets it.
func (l *Loop) At(timer *Timer, at time.Time) {
	if !at.After(l.now) {
		at = l.now.Add(1)
	}
	l.timers.Set(timer, at)
}

// After sets the timer to ring after the delay.
func (l *Loop) After(timer *Timer, delay time.Duration) { l.At(timer, l.now.Add(delay)) }

// Cancel unsets the timer.
func (l *Loop) Cancel(timer *Timer) { l.timers.Cancel(timer) }

func (l *Loop) fireTimers() { l.timers.Ring(l.now) }

// millisecondsToTimer rounds up, since waking early would spin.
func (l *Loop) millisecondsToTimer() int {
	next := l.timers.Next()
	if next.IsZero() {
		return -1
	}
	wait := min(max(next.Sub(l.now), 0), time.Hour)
	return int((wait + time.Millisecond - 1) / time.Millisecond)
}

type timerHeap []*Timer

func (h timerHeap) Len() int           { return len(h) }
func (h timerHeap) Less(i, j int) bool { return h[i].at.Before(h[j].at) }

func (h timerHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].place, h[j].place = i+1, j+1
}

func (h *timerHeap) Push(item any) {
	timer, _ := item.(*Timer)
	*h = append(*h, timer)
	timer.place = len(*h)
}

func (h *timerHeap) Pop() any {
	last := len(*h) - 1
	timer := (*h)[last]
	(*h)[last], timer.place = nil, 0
	*h = (*h)[:last]
	return timer
}
