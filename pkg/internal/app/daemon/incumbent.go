package daemon

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/pkg/internal/app/takeover"
)

// controlSocket is the name under which the admin socket is passed in a takeover. HTTP listeners are named by address.
const controlSocket = "control"

// incumbent implements takeover.Incumbent.
type incumbent struct{ *daemon }

func (d incumbent) Yield() (takeover.Listeners, error) {
	// Stop the tasks before changing the stage: keepNetwork may be in reclaimNode, which changes it too.
	d.tasks.stop()
	d.advance(onYield)
	d.controller.Hold()
	d.data.Load().relay.DistrustServices()
	listeners, err := d.sites.export()
	if err != nil {
		return nil, err
	}
	control, err := d.admin.Export()
	if err != nil {
		listeners.Close()
		return nil, fmt.Errorf("copy the control socket: %w", err)
	}
	listeners[controlSocket] = control
	return listeners, nil
}

// vacateTime is how long a rollback waits for the relay's connections to be handed off, since the older successor
// cannot import them. Most need a few milliseconds.
const vacateTime = 500 * time.Millisecond

func (d incumbent) Export(rollback bool) (*contract.Snapshot, error) {
	if d.life.read().stage == yieldingUnstarted {
		return nil, nil
	}
	relay := d.data.Load().relay
	if rollback {
		ctx, cancel := context.WithTimeout(context.Background(), vacateTime)
		defer cancel()
		relay.Vacate(ctx)
	}
	return relay.Export()
}

func (d incumbent) Release() {
	// Stop listening first, or a tool that asks about the node could be told that its daemon is stopping.
	d.stopListening()
	d.advance(onRelease)
	d.data.Load().relay.Release()
	d.flowLogTask.stop()
}

func (d incumbent) Resume(cause error) {
	d.failedTakeovers.Add(1)
	d.warn("TakeoverFailed", "a new daemon failed to take over, so this one carries on: "+cause.Error())
	data := d.data.Load()
	d.advance(onResume)
	if d.life.read().stage == starting {
		if err := data.kernel.Reload(); err != nil {
			d.warn("TakeoverFailed", "cannot read what the new daemon wrote: "+err.Error())
		}
		return
	}
	data.relay.Resume()
	if err := d.reclaimNode(); err != nil {
		d.setOutage(err)
	}
	d.startTasks()
}

// reclaimNode undoes what a failed successor did to the maps and the hooks, unless that has been done.
func (d *daemon) reclaimNode() error {
	if d.life.read().stage != reclaiming {
		return nil
	}
	d.controller.Hold()
	err := d.data.Load().kernel.Reload()
	d.controller.Resume()
	if err := errors.Join(err, d.checkForKubeProxy(), d.attach()); err != nil {
		return fmt.Errorf("cannot undo all that a failed successor did: %w", err)
	}
	d.advance(onReclaim)
	return nil
}
