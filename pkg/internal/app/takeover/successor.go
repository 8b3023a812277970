package takeover

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/rootsock"
)

// fenceMargin separates three deadlines of each request. First the successor times out and can log why. One margin
// later its fence has the kernel kill it, and one more margin later the owner resumes.
const fenceMargin = time.Second

// Begin returns once this process alone may write kernel state. Call it when all
// that could be slow or fail, such as the first list from the API server, is done.
//
// If there is a predecessor, Begin returns its listeners, and the kernel kills
// this process unless Receive and Commit, or else Close, follow in time.
func (n *Node) Begin(ctx context.Context) (Listeners, error) {
	if n.Owner() {
		return Listeners{}, nil
	}
	listeners, err := n.begin(ctx)
	if err != nil {
		n.Close()
		if !errors.Is(err, ErrReplaced) {
			err = fmt.Errorf("take over: %w", err)
		}
	}
	return listeners, err
}

func (n *Node) begin(ctx context.Context) (_ Listeners, err error) {
	if n.queue, err = waitForLock(ctx, n.path(queueFile)); err != nil {
		return nil, err
	}
	waiting, cancel := context.WithTimeoutCause(ctx, n.options.Timeout,
		errors.New("the running daemon holds the node but does not listen"))
	defer cancel()
	for {
		if err := n.claimIfFree(); err != nil {
			return nil, err
		}
		if n.Owner() {
			n.endTakeover()
			return Listeners{}, nil
		}
		listeners, err := n.greet(ctx)
		if !errors.Is(err, errHungUp) && !errors.Is(err, unix.ECONNREFUSED) && !errors.Is(err, fs.ErrNotExist) {
			return listeners, err
		}
		// The owner is on its way out, and the lock will soon be free.
		n.hangUp()
		if err := sleep(waiting); err != nil {
			return nil, err
		}
	}
}

func (n *Node) greet(ctx context.Context) (Listeners, error) {
	conn, err := rootsock.Dial(ctx, "unixpacket", n.path(socketFile))
	if err != nil {
		return nil, err
	}
	n.predecessor = &wire{conn}
	if n.fence, err = newFence(); err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	answer, err := n.ask(header{Kind: kindHello, Versions: []int{protocolVersion}, Format: n.options.Format},
		n.options.Timeout, kindListeners)
	if err != nil {
		return nil, errors.Join(context.Cause(ctx), err)
	}
	listeners, err := unpackListeners(answer)
	if err != nil {
		return nil, err
	}
	n.guard = listeners[guardName]
	delete(listeners, guardName)
	return listeners, nil
}

// HasPredecessor reports whether Begin has found a daemon to take over from.
func (n *Node) HasPredecessor() bool { return n.predecessor != nil }

// Receive stops the predecessor's relay and returns it, or nil when there is no
// predecessor. The caller owns the descriptors. Connections stand still from now
// until the new relay starts.
func (n *Node) Receive() (*contract.Snapshot, error) {
	if n.predecessor == nil {
		return nil, nil //nolint:nilnil // a first start has nothing to receive
	}
	answer, err := n.ask(header{Kind: kindExport}, min(n.options.Timeout, maxPause), kindSnapshot)
	if err != nil {
		return nil, fmt.Errorf("take over connections: %w", err)
	}
	if len(answer.descriptors) == 0 && len(answer.data) == 0 {
		return nil, nil //nolint:nilnil // the predecessor had not started its relay
	}
	return &contract.Snapshot{Descriptors: answer.descriptors, State: answer.data}, nil
}

// Commit makes this process the owner. After an error the predecessor carries
// on, and the caller must let go of the snapshot without touching its sockets.
func (n *Node) Commit() error {
	if n.predecessor == nil {
		return nil
	}
	_, err := n.ask(header{Kind: kindReady}, maxPause, kindDone)
	if err == nil {
		err = n.claimIfFree()
	}
	if err == nil && !n.Owner() {
		err = fmt.Errorf("%s is still %w", n.path(ownerFile), errLocked)
	}
	if err != nil {
		return fmt.Errorf("complete the takeover: %w", err)
	}
	n.endTakeover()
	return nil
}

// ask sends a request and returns the answer. It first arms the fence, which kills this process unless it makes its
// next request, or ends the takeover, within lease plus fenceMargin.
func (n *Node) ask(request header, lease time.Duration, want kind) (message, error) {
	request.Lease = lease + fenceMargin
	if err := n.fence.arm(request.Lease); err != nil {
		return message{}, err
	}
	if err := n.predecessor.SetDeadline(time.Now().Add(lease)); err != nil {
		return message{}, err
	}
	if err := n.predecessor.send(message{header: request}); err != nil {
		return message{}, err
	}
	answer, err := n.predecessor.receive(want)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		err = fmt.Errorf("the running daemon does not answer within %v (if it is stuck, kill it: flows in the kernel "+
			"carry on)", lease)
	}
	return answer, err
}

func (n *Node) hangUp() {
	if n.predecessor != nil {
		_ = n.predecessor.Close()
	}
	if n.fence != nil {
		n.fence.remove()
	}
	n.predecessor, n.fence = nil, nil
}

func (n *Node) endTakeover() {
	n.hangUp()
	if n.queue != nil {
		_ = n.queue.Close()
		n.queue = nil
	}
}
