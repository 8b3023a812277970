// Package takeover decides which daemon serves a node, and passes the node from
// a running daemon to the next without losing a connection.
//
// The owner holds a lock in the state directory and listens on a socket there.
// A successor leads it through three exchanges:
//
//	successor                     owner
//	Begin    -- hello -->         Yield: stops writing kernel state, still relays
//	         <-- listeners --
//	  loads its programs and writes the maps
//	Receive  -- export -->        Export: stops the relay
//	         <-- snapshot --
//	  imports the connections and attaches its programs
//	Commit   -- ready -->         Release: closes its sockets and unlocks
//	         <-- done --
//	  starts its relay
//
// Until the owner reads "ready", any failure makes it Resume. The successor does no I/O on the imported connections
// until it reads "done", so the two daemons never use the same socket at once.
package takeover

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/sluice-proxy/sluice/pkg/internal/ops/rootsock"
)

const (
	// DefaultTimeout is ample for loading the programs and 50,000 Services.
	DefaultTimeout = time.Minute
	// maxPause bounds the part of a takeover in which connections stand still.
	maxPause = 10 * time.Second
	// pollInterval paces the waits for a lock or for a free descriptor.
	pollInterval = 20 * time.Millisecond

	socketFile = "takeover.sock"
)

// ErrReplaced tells a daemon to idle, because a later one serves the node.
var ErrReplaced = errors.New("a later daemon serves this node")

// Options identify a daemon.
type Options struct {
	StateDir string
	// BPFFS is where the pins are. Both daemons of a takeover must see the same.
	BPFFS string
	// Instance stays the same when this daemon is restarted, as a pod's UID does.
	// An instance never takes the node from one that first started after it.
	// Empty makes each start a new instance.
	Instance string
	// Format is the version of the stored state. An owner takes a successor with a lower one for a rollback.
	Format int
	// Timeout bounds the time from Begin to Receive. Zero means DefaultTimeout.
	Timeout time.Duration
	Log     *slog.Logger
}

// Node is a daemon's claim on its node. One goroutine at a time may use it.
type Node struct {
	options Options
	self    identity

	// The owner holds these three. The guard is nil if a process that is no daemon has bound its name.
	lock     *os.File
	listener rootsock.Listener
	guard    net.Listener

	// A successor holds these from Begin to Commit.
	queue       *os.File
	predecessor *wire
	fence       *fence
}

// Join makes this process the owner if the node has none. Otherwise it checks
// that a takeover is possible, and disturbs no one. It returns ErrReplaced to a
// restarted daemon whose successor is alive.
func Join(ctx context.Context, options Options) (*Node, error) {
	if options.Timeout == 0 {
		options.Timeout = DefaultTimeout
	}
	if err := os.MkdirAll(options.StateDir, 0o700); err != nil {
		return nil, fmt.Errorf("create state directory: %w", err)
	}
	queue, err := waitForLock(ctx, filepath.Join(options.StateDir, queueFile))
	if err != nil {
		return nil, err
	}
	defer func() { _ = queue.Close() }()

	n := &Node{options: options}
	if n.self, err = identify(options); err != nil {
		return nil, err
	}
	if err := n.claimIfFree(); err != nil {
		n.Close()
		return nil, err
	}
	return n, nil
}

// Owner reports whether this process holds the node.
func (n *Node) Owner() bool { return n.lock != nil }

// claimIfFree becomes the owner, or else checks that the owner may be replaced.
// The caller holds the lock on queueFile.
func (n *Node) claimIfFree() (err error) {
	lock, err := tryLock(n.path(ownerFile))
	if errors.Is(err, errLocked) {
		owner, err := readOwner(n.path(ownerFile))
		if err != nil {
			return err
		}
		return n.self.mayReplace(owner, n.options.StateDir)
	}
	if err != nil {
		return err
	}
	n.lock = lock
	if n.guard == nil {
		if n.guard, err = claimNamespace(n.options.Log); err != nil {
			return err
		}
	}
	if n.guard != nil {
		go announce(n.guard, n.options.StateDir)
	}
	if err := writeOwner(lock, n.self); err != nil {
		return err
	}
	n.listener, err = rootsock.Listen("unixpacket", n.path(socketFile))
	return err
}

// Close gives up the node, or the takeover in progress. The predecessor carries
// on at once, so stop writing kernel state first.
func (n *Node) Close() {
	if n.listener.UnixListener != nil {
		_ = n.listener.Close()
	}
	if n.guard != nil {
		_ = n.guard.Close()
	}
	if n.lock != nil {
		_ = n.lock.Close()
	}
	n.listener, n.guard, n.lock = rootsock.Listener{}, nil, nil
	n.endTakeover()
}

func (n *Node) path(name string) string { return filepath.Join(n.options.StateDir, name) }

func sleep(ctx context.Context) error {
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(pollInterval):
		return nil
	}
}
