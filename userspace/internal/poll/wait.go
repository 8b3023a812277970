package poll

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Go's scheduler takes a goroutine's processor (its P) away 20 µs into a system call, and wakes other threads to do it.
// That costs a busy loop a tenth of its speed. So a loop that has just had events waits for the next in a raw system
// call, which keeps the P. Each loop raises GOMAXPROCS by one, so that other goroutines lose no P to it.

// briefWait bounds such a wait, in milliseconds. It is longer than the kernel's tick, or else each wait
// would reprogram the hardware timer, which is slow in a virtual machine.
const briefWait = 11

var processors sync.Mutex

func addProcessors(count int) {
	processors.Lock()
	defer processors.Unlock()
	runtime.GOMAXPROCS(runtime.GOMAXPROCS(0) + count)
}

// wait returns the number of events that it has filled in.
func (l *Loop) wait(events []unix.EpollEvent) int {
	timeout := l.millisecondsToTimer()
	if l.load > 0 {
		if timeout < 0 || timeout > briefWait {
			timeout = briefWait
		}
		// The runtime's preemption signal interrupts this wait, so it cannot hold up the garbage collector. An error
		// counts as no events, so the next turn takes the ordinary wait below, which deals with any that persists.
		n, _, _ := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(l.epoll), uintptr(unsafe.Pointer(&events[0])),
			uintptr(len(events)), uintptr(timeout), 0, 0)
		return max(int(n), 0)
	}
	n, err := unix.EpollWait(int(l.epoll), events, timeout)
	if errors.Is(err, unix.EINTR) {
		return 0
	}
	if err != nil {
		panic(fmt.Errorf("wait for events: %w", err)) // only a closed epoll descriptor can cause this
	}
	return n
}
