package main

import (
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/sluice-proxy/sluice/internal/netlab"
	"github.com/sluice-proxy/sluice/test/lab"
)

// A shared machine's speed swings by a quarter from one second to the next. So
// the contenders' load tools run side by side and take turns this short, each
// suspended while it waits, and all meet the machine in the same moods.
const turnLength = 50 * time.Millisecond

// load is one run of a load tool in an arena's client.
type load struct {
	arena   *arena
	command []string

	process *netlab.Process
	output  strings.Builder
	// share is the part of the time that was its own.
	share float64
	// busy is the machine's CPU time during its turns, in microseconds.
	busy float64
}

// takeTurns runs the loads to their ends. One that has ended still gets its
// turns, so that the shares of the others stay the same throughout.
func takeTurns(t lab.TB, loads []*load) {
	held := make([]time.Duration, len(loads))
	began := time.Now()
	for slices.ContainsFunc(loads, (*load).unfinished) {
		for i, l := range loads {
			held[i] += l.takeTurn(t)
		}
		if time.Since(began) > 10*time.Minute {
			t.Fatalf("%s never ended", loads[0].command[0])
		}
	}
	for i, l := range loads {
		l.share = float64(held[i]) / float64(time.Since(began))
	}
}

func (l *load) unfinished() bool { return l.process == nil || !l.process.Exited() }

func (l *load) takeTurn(t lab.TB) time.Duration {
	busy, began := busyMicroseconds(t), time.Now()
	if l.process == nil {
		l.start(t)
	}
	l.process.Signal(syscall.SIGCONT)
	time.Sleep(turnLength)
	l.process.Signal(syscall.SIGSTOP)
	held := l.arena.lastDelivery(t).Sub(began)
	l.busy += busyMicroseconds(t) - busy
	return held
}

func (l *load) start(t lab.TB) {
	cmd := lab.Command(t, l.command[0], l.command[1:]...)
	cmd.Stdout, cmd.Stderr = &l.output, &l.output
	var err error
	l.process, err = l.arena.client.Start(cmd)
	lab.Must(t, err)
	t.Cleanup(l.process.Kill)
}

// result returns what the tool printed.
func (l *load) result(t lab.TB) string {
	if err := l.process.Wait(); err != nil {
		t.Fatalf("%s: %v\n%s", strings.Join(l.command, " "), err, &l.output)
	}
	return l.output.String()
}

// lastDelivery waits until no more reaches the server, and returns when the last
// did. What a proxy has buffered is thus delivered in its own time.
func (a *arena) lastDelivery(t lab.TB) time.Time {
	received := func() uint64 {
		link, err := a.server.Link(lab.Uplink)
		lab.Must(t, err)
		return link.Attrs().Statistics.RxPackets
	}
	for deadline := time.Now().Add(time.Second); ; {
		last, count := time.Now(), received()
		time.Sleep(time.Millisecond)
		if received() == count || last.After(deadline) {
			return last
		}
	}
}
