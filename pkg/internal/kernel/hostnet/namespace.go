package hostnet

import (
	"errors"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// namespace is an open network namespace. It keeps the namespace alive until Close.
type namespace struct {
	*os.File
	inode uint64
}

// ownNamespace opens the namespace of the calling thread.
func ownNamespace() (*namespace, error) {
	file, err := os.Open("/proc/thread-self/ns/net")
	if err != nil {
		return nil, err
	}
	return newNamespace(file)
}

// copyNamespace opens the namespace that fd refers to, and leaves fd to its owner.
func copyNamespace(fd int) (*namespace, error) {
	duplicate, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return newNamespace(os.NewFile(uintptr(duplicate), "network namespace"))
}

func newNamespace(file *os.File) (*namespace, error) {
	var stat unix.Stat_t
	if err := unix.Fstat(int(file.Fd()), &stat); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &namespace{File: file, inode: stat.Ino}, nil
}

func (n *namespace) fd() int { return int(n.Fd()) }

// do calls f on a thread inside the namespace. Sockets that f opens stay there,
// and /proc/sys/net shows f that namespace's settings.
func (n *namespace) do(f func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		// The main thread must stay in the node's namespace, since /proc/PID/ns/net shows that thread's. If this
		// goroutine landed on it, keep it locked and recurse, which forces the next goroutine onto another thread.
		if unix.Gettid() == unix.Getpid() {
			defer runtime.UnlockOSThread()
			done <- n.do(f)
			return
		}
		done <- n.visit(f)
	}()
	return <-done
}

// visit moves the locked thread into the namespace for f, and unlocks it once it is back. If it cannot get back it
// stays locked, so Go ends the thread and runs no other goroutine in the wrong namespace.
func (n *namespace) visit(f func() error) error {
	home, err := ownNamespace()
	if err != nil {
		return err
	}
	defer home.Close()
	if err := unix.Setns(n.fd(), unix.CLONE_NEWNET); err != nil {
		return fmt.Errorf("enter the network namespace: %w", err)
	}
	outcome := f()
	if err := unix.Setns(home.fd(), unix.CLONE_NEWNET); err == nil {
		runtime.UnlockOSThread()
	}
	return outcome
}
