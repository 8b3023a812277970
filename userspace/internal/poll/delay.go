package poll

import "time"

// sampleInterval is how often a loop that has work measures its delay.
const sampleInterval = 20 * time.Millisecond

// sampler measures how long work waits for a loop. A timer waits as any event would that came at its
// time: for the CPU, and for the work ahead of it. Handlers add the waits in queues of their own.
type sampler struct {
	loop   *Loop
	timer  Timer
	queued time.Duration
	report func(delay time.Duration) (again bool)
}

// Measure has the loop report its delay while it has events, and for as long as report asks for more.
func (l *Loop) Measure(report func(delay time.Duration) (again bool)) {
	l.sampler = sampler{loop: l, report: report}
	l.sampler.timer.Alarm = &l.sampler
}

// NoteDelay adds to the next sample that work has waited so long in a handler's queue.
func (l *Loop) NoteDelay(delay time.Duration) { l.sampler.queued = max(l.sampler.queued, delay) }

func (s *sampler) start() {
	if s.report != nil && !s.timer.IsSet() {
		s.loop.After(&s.timer, sampleInterval)
	}
}

// Due takes a sample.
func (s *sampler) Due() {
	delay := max(s.loop.now.Sub(s.timer.at), s.queued)
	s.queued = 0
	if s.report(delay) {
		s.start()
	}
}
