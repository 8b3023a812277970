package poll

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/userspace/internal/sock"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newLoop(t *testing.T) *Loop {
	l, err := New()
	must(t, err)
	t.Cleanup(l.Close)
	return l
}

func TestTimersRingOnceInTheOrderOfTheirLastSetting(t *testing.T) {
	l, random := newLoop(t), rand.New(rand.NewPCG(1, 2))
	timers := make([]Timer, 50)
	var rung []time.Time
	due := map[int]time.Time{}
	for i := range timers {
		timers[i].Alarm = AlarmFunc(func() {
			rung = append(rung, due[i])
			delete(due, i)
		})
	}
	for range 5000 {
		switch i := random.IntN(len(timers)); random.IntN(4) {
		case 0:
			l.Cancel(&timers[i])
			delete(due, i)
		case 1:
			l.now = l.now.Add(time.Duration(random.IntN(100)))
			want := slices.DeleteFunc(slices.SortedFunc(maps.Values(due), time.Time.Compare), l.now.Before)
			rung = nil
			l.fireTimers()
			if !slices.Equal(rung, want) {
				t.Fatalf("the timers of %v rang, want %v", rung, want)
			}
		default:
			due[i] = l.now.Add(time.Duration(1 + random.IntN(1000)))
			l.At(&timers[i], due[i])
		}
	}
}

func TestAnAlarmThatSetsItselfCannotHoldTheLoop(t *testing.T) {
	l, rings := newLoop(t), 0
	var timer Timer
	timer.Alarm = AlarmFunc(func() {
		rings++
		if rings < 10 {
			l.After(&timer, -time.Second)
		}
	})
	l.After(&timer, 0)
	l.now = l.now.Add(time.Millisecond)
	l.fireTimers()
	if rings != 1 {
		t.Errorf("it rang %d times in one turn", rings)
	}
}

func TestAReusedDescriptorGetsNoStaleEvent(t *testing.T) {
	l := newLoop(t)
	event := func(pending uint) sock.FD {
		fd, err := unix.Eventfd(pending, unix.EFD_CLOEXEC)
		must(t, err)
		t.Cleanup(sock.FD(fd).Close)
		return sock.FD(fd)
	}
	// Both are ready in one batch. Whichever comes first puts a quiet one in the other's place.
	ready, quiet, done := []sock.FD{event(1), event(1)}, event(0), make(chan error, 2)
	for i, fd := range ready {
		must(t, l.Watch(fd, unix.EPOLLIN|unix.EPOLLET, HandlerFunc(func(uint32) {
			other := ready[1-i]
			l.Forget(other)
			err := unix.Dup3(int(quiet), int(other), unix.O_CLOEXEC)
			if err == nil {
				err = l.Watch(other, unix.EPOLLIN, HandlerFunc(func(uint32) {
					t.Error("the quiet descriptor got an event")
				}))
			}
			done <- err
		})))
	}
	l.Start()
	must(t, <-done)
	l.Stop()
}

func TestALoopReportsHowLongWorkWaitsAndFallsSilentWhenIdle(t *testing.T) {
	const stall, queued = 100 * time.Millisecond, time.Hour
	l, delays := newLoop(t), make(chan time.Duration, 100)
	l.Measure(func(delay time.Duration) bool {
		delays <- delay
		return false
	})
	l.sampler.start()
	l.Post(func() { time.Sleep(sampleInterval + stall) })
	l.Start()
	if delay := <-delays; delay < stall {
		t.Errorf("a stall of %s gave a delay of %s", stall, delay)
	}
	l.Post(func() { l.NoteDelay(queued) })
	// A sample of the first call may come before.
	if delay := <-delays; delay != queued && <-delays != queued {
		t.Errorf("a handler's queue gave a delay of %s", delay)
	}
	time.Sleep(10 * sampleInterval)
	if len(delays) > 1 {
		t.Errorf("an idle loop took %d samples", len(delays))
	}
}
