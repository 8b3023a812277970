package takeover

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/sluice-proxy/sluice/internal/contract"
)

// helloTimeout is how long a connection may stay silent. A successor speaks at once.
const helloTimeout = 5 * time.Second

// Incumbent is the daemon that owns the node. Serve makes the calls: Yield, then
// perhaps Export, and at last either Release or Resume.
type Incumbent interface {
	// Yield stops everything that writes kernel state, but for the relay. It returns
	// copies of its listeners, which the caller closes, and goes on serving.
	Yield() (Listeners, error)
	// Export stops the relay. It returns nil if the relay has not started. In a rollback
	// the successor is of an earlier format, and cannot take over the connections.
	Export(rollback bool) (*contract.Snapshot, error)
	// Release closes this process's copies of the relay's sockets and of the listeners. No peer gets a FIN or a reset.
	Release()
	// Resume undoes Yield and any Export, also when they failed. The successor
	// may have written the maps and attached its own programs.
	Resume(cause error)
}

// Serve answers successors. It returns ErrReplaced when one has taken the node,
// or nil when ctx ends, though never in the middle of a takeover. It may be
// called again after that, and a successor that comes in between waits.
func (n *Node) Serve(ctx context.Context, incumbent Incumbent) error {
	listener := n.listener
	if listener.UnixListener == nil {
		return errors.New("serve takeovers: this daemon does not own the node")
	}
	for ctx.Err() == nil {
		_ = listener.SetDeadline(time.Time{})
		stop := context.AfterFunc(ctx, func() { _ = listener.SetDeadline(time.Now()) })
		conn, err := listener.AcceptUnix()
		stop()
		if err != nil {
			_ = sleep(ctx) // descriptors may have run out
			continue
		}
		successor := &wire{conn}
		err = n.handOver(successor, incumbent)
		if err != nil {
			n.options.Log.Warn("A takeover failed, and this daemon carries on", "err", err)
			_ = successor.SetDeadline(time.Now().Add(fenceMargin))
			_ = successor.send(message{header: header{Kind: kindRefused, Reason: err.Error()}})
		}
		_ = conn.Close()
		if err == nil {
			return ErrReplaced
		}
	}
	return nil
}

func (n *Node) handOver(successor *wire, incumbent Incumbent) error {
	_ = successor.SetDeadline(time.Now().Add(helloTimeout))
	hello, err := successor.expect(kindHello)
	if err != nil {
		return err
	}
	if !slices.Contains(hello.Versions, protocolVersion) {
		return fmt.Errorf("it speaks takeover protocol %d, not %v (stop it, then start the new one)", protocolVersion,
			hello.Versions)
	}
	n.options.Log.Info("Handing the node to a new daemon")
	if err := n.transfer(successor, incumbent, hello.Format < n.options.Format); err != nil {
		incumbent.Resume(err)
		return err
	}
	incumbent.Release()
	n.Close()
	// The node is released, so this daemon cannot resume. If the successor has just died, the node is left as after a
	// crash.
	if err := successor.send(message{header: header{Kind: kindDone}}); err != nil {
		n.options.Log.Error("The new daemon went away as it took the node", "err", err)
	}
	return nil
}

func (n *Node) transfer(successor *wire, incumbent Incumbent, rollback bool) error {
	if err := n.passListeners(successor, incumbent); err != nil {
		return err
	}
	if _, err := successor.expect(kindExport); err != nil {
		return err
	}
	snapshot, err := incumbent.Export(rollback)
	if err != nil {
		return err
	}
	answer := message{header: header{Kind: kindSnapshot}}
	if snapshot != nil {
		answer.descriptors, answer.data = snapshot.Descriptors, snapshot.State
	}
	if err := successor.send(answer); err != nil {
		return err
	}
	_, err = successor.expect(kindReady)
	return err
}

func (n *Node) passListeners(successor *wire, incumbent Incumbent) error {
	copies, err := incumbent.Yield()
	if err != nil {
		return err
	}
	// A copy that stayed open would hold its port against a later daemon.
	defer copies.Close()
	listeners := Listeners{}
	maps.Copy(listeners, copies)
	if n.guard != nil {
		listeners[guardName] = n.guard
	}
	answer, err := listeners.pack()
	if err != nil {
		return err
	}
	return successor.send(answer)
}

// expect reads a request, and sets the connection's deadline to the end of its lease. The successor armed its fence
// before it sent the request, so by that deadline the successor has either gone on or been killed.
func (w *wire) expect(want kind) (header, error) {
	request, err := w.receive(want)
	if err != nil {
		return header{}, err
	}
	closeDescriptors(request.descriptors)
	return request.header, w.SetDeadline(time.Now().Add(request.Lease + fenceMargin))
}
