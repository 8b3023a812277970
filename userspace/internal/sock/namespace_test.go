package sock

import (
	"errors"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/internal/netlab"
)

func TestMain(m *testing.M) { netlab.Main(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// homeOfNewSockets identifies the namespace of a socket that is opened by way of run.
func homeOfNewSockets(t *testing.T, run func(func() error) error) (cookie uint64) {
	t.Helper()
	must(t, run(func() error {
		fd, err := Open(model.IPv4, unix.SOCK_DGRAM, 0)
		if err != nil {
			return err
		}
		defer fd.Close()
		cookie, err = unix.GetsockoptUint64(int(fd), unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
		return err
	}))
	return cookie
}

func directly(open func() error) error { return open() }

func TestOnlySocketsOpenedWithinBelongToTheNamespace(t *testing.T) {
	// The test keeps its thread, to see where Within leaves it.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	node := homeOfNewSockets(t, directly)
	n, err := NewNamespace()
	must(t, err)
	defer n.Close()

	relay := homeOfNewSockets(t, n.Within)
	if fromMain := homeOfNewSockets(t, n.WithinFromMain); relay == node || fromMain != relay {
		t.Errorf("the node is namespace %d, and the sockets are in %d and %d", node, relay, fromMain)
	}
	if err := n.Within(func() error { return unix.EMFILE }); !errors.Is(err, unix.EMFILE) {
		t.Errorf("the function's error became %v", err)
	}
	if after := homeOfNewSockets(t, directly); after != node {
		t.Errorf("the thread has stayed in namespace %d", after)
	}
}

func TestANamespaceOutlivesItsMakerInASuccessor(t *testing.T) {
	first, err := NewNamespace()
	must(t, err)
	relay := homeOfNewSockets(t, first.Within)
	passed, err := unix.Dup(int(first.FD()))
	must(t, err)
	first.Close()

	second, err := AdoptNamespace(FD(passed))
	must(t, err)
	defer second.Close()
	if adopted := homeOfNewSockets(t, second.Within); adopted != relay {
		t.Errorf("the successor has namespace %d, want %d", adopted, relay)
	}
}

func TestNothingRunsOnTheNodeInPlaceOfABadNamespace(t *testing.T) {
	notOne, err := Open(model.IPv4, unix.SOCK_DGRAM, 0)
	must(t, err)
	n, err := AdoptNamespace(notOne)
	must(t, err)
	defer n.Close()
	ran := false
	err = n.Within(func() error {
		ran = true
		return nil
	})
	if err == nil || ran {
		t.Errorf("the function ran is %t, and the error is %v", ran, err)
	}
}
