package poll

import "time"

// sampleInterval is how often a loop that has work measures its delay.
const sampleInterval = 20 * time.Millisecond

// sampler measures how long work waits for a loop, by how late a timer fires. Like any event, the timer has to wait for
// the CPU and for the work ahead of it. Handlers report waits in their own queues with NoteDelay.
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

// NoteDelay reports that work has waited for delay in a handler's own queue. The next sample is at least that long.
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
