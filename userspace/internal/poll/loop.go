// Package poll is an event loop over epoll. One goroutine serves many sockets
// and timers, so an idle connection costs no stack.
package poll

import (
	"encoding/binary"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/userspace/internal/sock"
)

// Handler is told of a descriptor's epoll events.
type Handler interface {
	Ready(events uint32)
}

// HandlerFunc adapts a function to a Handler.
type HandlerFunc func(events uint32)

// Ready calls f.
func (f HandlerFunc) Ready(events uint32) { f(events) }

// Loop runs handlers and timers on one goroutine. Post may be called from any
// other. The remaining methods, and all that the handlers touch, belong to that
// goroutine between Start and Stop, and to the caller of those two otherwise.
type Loop struct {
	epoll   sock.FD
	watches []watch // by descriptor
	timers  Timers
	sampler sampler
	now     time.Time
	load    int
	quit    bool
	done    chan struct{} // nil unless the loop runs

	mailbox struct {
		sync.Mutex
		bell  sock.FD
		calls []func()
	}
}

// A watch's serial number tells the events of a closed descriptor, which may
// still be in the batch, from those of a new one with the same number.
type watch struct {
	handler Handler
	serial  int32
}

// batchSize is large so that one turn of the loop takes in a whole backlog of events. The long turn makes the timers
// late, which is how the sampler detects the backlog.
const batchSize = 1024

// New returns a loop that is not yet running.
func New() (*Loop, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("create an event loop: %w", err)
	}
	l := &Loop{epoll: sock.FD(epoll), now: time.Now()}
	addProcessors(1)
	bell, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	l.mailbox.bell = sock.FD(bell)
	if err == nil {
		err = l.Watch(l.mailbox.bell, unix.EPOLLIN|unix.EPOLLET, HandlerFunc(func(uint32) { l.RunPosted() }))
	}
	if err != nil {
		l.Close()
		return nil, fmt.Errorf("create an event loop's mailbox: %w", err)
	}
	return l, nil
}

// Now returns the time at which the loop last woke.
func (l *Loop) Now() time.Time { return l.now }

// Load returns the number of events that the loop last woke to.
func (l *Loop) Load() int { return l.load }

// Watch tells the handler of the descriptor's events.
func (l *Loop) Watch(fd sock.FD, events uint32, handler Handler) error {
	if missing := int(fd) + 1 - len(l.watches); missing > 0 {
		l.watches = append(l.watches, make([]watch, missing)...)
	}
	l.watches[fd] = watch{handler, l.watches[fd].serial + 1}
	return l.control(unix.EPOLL_CTL_ADD, fd, events)
}

// Rearm has an edge-triggered descriptor report its present state once more.
func (l *Loop) Rearm(fd sock.FD, events uint32) error {
	return l.control(unix.EPOLL_CTL_MOD, fd, events)
}

// Unwatch ends the watch of a descriptor that stays open, if it has one.
func (l *Loop) Unwatch(fd sock.FD) {
	_ = l.control(unix.EPOLL_CTL_DEL, fd, 0)
	l.Forget(fd)
}

// Forget ends the watch of an edge-triggered descriptor that is about to be
// closed, and saves the system call of Unwatch.
func (l *Loop) Forget(fd sock.FD) {
	if fd != sock.None && int(fd) < len(l.watches) {
		l.watches[fd].handler = nil
	}
}

func (l *Loop) control(operation int, fd sock.FD, events uint32) error {
	event := unix.EpollEvent{Events: events, Fd: int32(fd)}
	if operation != unix.EPOLL_CTL_DEL {
		event.Pad = l.watches[fd].serial
	}
	if err := unix.EpollCtl(int(l.epoll), operation, int(fd), &event); err != nil {
		return fmt.Errorf("watch a socket: %w", err)
	}
	return nil
}

// Post has the loop make the call soon. After Close it does nothing.
func (l *Loop) Post(call func()) {
	l.mailbox.Lock()
	defer l.mailbox.Unlock()
	if l.mailbox.bell == sock.None {
		return
	}
	l.mailbox.calls = append(l.mailbox.calls, call)
	if len(l.mailbox.calls) == 1 {
		var one [8]byte
		binary.NativeEndian.PutUint64(one[:], 1)
		// The eventfd is never read: each write raises a new edge-triggered event, and its 64-bit counter will not
		// fill.
		_, _ = unix.Write(int(l.mailbox.bell), one[:])
	}
}

// RunPosted makes the calls that wait in the mailbox.
func (l *Loop) RunPosted() {
	l.mailbox.Lock()
	calls := l.mailbox.calls
	l.mailbox.calls = nil
	l.mailbox.Unlock()
	for _, call := range calls {
		call()
	}
}

// Start runs the loop on a new goroutine, unless it is running.
func (l *Loop) Start() {
	if l.done == nil {
		l.quit, l.done = false, make(chan struct{})
		go l.run(l.done)
	}
}

// Stop returns once the loop has stopped. Events and timers wait for the next Start.
func (l *Loop) Stop() {
	if l.done != nil {
		l.Post(func() { l.quit = true })
		<-l.done
		l.done = nil
	}
}

// Close stops the loop for good. The watched descriptors stay open.
func (l *Loop) Close() {
	l.Stop()
	l.mailbox.Lock()
	defer l.mailbox.Unlock()
	if l.epoll != sock.None {
		addProcessors(-1)
	}
	l.mailbox.bell.Close()
	l.epoll.Close()
	l.mailbox.bell, l.epoll = sock.None, sock.None
}

func (l *Loop) run(done chan<- struct{}) {
	defer close(done)
	events := make([]unix.EpollEvent, batchSize)
	for l.now = time.Now(); !l.quit; {
		l.load = l.wait(events)
		l.now = time.Now()
		for _, event := range events[:l.load] {
			if w := l.watches[event.Fd]; w.handler != nil && w.serial == event.Pad {
				w.handler.Ready(event.Events)
			}
		}
		l.fireTimers()
		if l.load > 0 {
			l.sampler.start()
		}
	}
}
