package takeover

import (
	"fmt"
	"structs"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// fence has the kernel kill this process at a deadline. A successor that hangs
// or is frozen holds copies of the owner's sockets, which keeps them from
// closing, and would write stale state if it woke. The owner cannot signal it
// across PID namespaces, so the successor arms this before it asks for anything.
//
// The timer's SIGKILL does not reach process 1 of a PID namespace. Such a successor survives, but the owner still
// resumes when the lease ends.
type fence struct{ timer int32 }

func newFence() (*fence, error) {
	const notifyBySignal = 0
	event := struct {
		_              structs.HostLayout
		_              uint64
		signal, notify int32
		_              [48]byte
	}{signal: int32(unix.SIGKILL), notify: notifyBySignal}
	f := &fence{}
	_, _, errno := unix.Syscall(unix.SYS_TIMER_CREATE, unix.CLOCK_MONOTONIC,
		uintptr(unsafe.Pointer(&event)), uintptr(unsafe.Pointer(&f.timer)))
	if errno != 0 {
		return nil, fmt.Errorf("create the takeover's timer: %w", errno)
	}
	return f, nil
}

// arm replaces any earlier deadline.
func (f *fence) arm(after time.Duration) error {
	setting := unix.ItimerSpec{Value: unix.NsecToTimespec(after.Nanoseconds())}
	_, _, errno := unix.Syscall6(unix.SYS_TIMER_SETTIME, uintptr(f.timer), 0, uintptr(unsafe.Pointer(&setting)), 0, 0, 0)
	if errno != 0 {
		return fmt.Errorf("set the takeover's timer: %w", errno)
	}
	return nil
}

func (f *fence) remove() {
	_, _, _ = unix.Syscall(unix.SYS_TIMER_DELETE, uintptr(f.timer), 0, 0)
}
