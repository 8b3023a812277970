package daemon

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/pkg/internal/app/takeover"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/admin"
)

// controlSocket names the tools' listener in a takeover. The others go by their addresses.
const controlSocket = "control"

// incumbent implements takeover.Incumbent.
type incumbent struct{ *daemon }

func (d incumbent) Yield() (takeover.Listeners, error) {
	d.state.setPhase(admin.HandingOver)
	d.chores.stop()
	d.controller.Hold()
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

// vacateTime is what the connections get to reach the kernel in a rollback. Most need a few milliseconds.
const vacateTime = 500 * time.Millisecond

func (d incumbent) Export(rollback bool) (*contract.Snapshot, error) {
	if !d.hasStarted {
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
	d.handedOver.Store(true)
	d.data.Load().relay.Release()
	d.stopListening()
}

func (d incumbent) Resume(cause error) {
	d.failedTakeovers.Add(1)
	d.warn("TakeoverFailed", "a new daemon failed to take over, so this one carries on: "+cause.Error())
	data := d.data.Load()
	if !d.hasStarted {
		d.state.setPhase(admin.Starting)
		if err := data.kernel.Reload(); err != nil {
			d.warn("TakeoverFailed", "cannot read what the new daemon wrote: "+err.Error())
		}
		return
	}
	data.relay.Resume()
	d.displaced = true
	if err := d.reclaimNode(); err != nil {
		d.setOutage(err)
	}
	d.state.setPhase(admin.Serving)
	d.startChores()
}

// reclaimNode undoes what a failed successor did to the maps and the hooks, unless that has been done.
func (d *daemon) reclaimNode() error {
	if !d.displaced {
		return nil
	}
	d.controller.Hold()
	err := d.data.Load().kernel.Reload()
	d.controller.Resume()
	if err := errors.Join(err, d.checkForKubeProxy(), d.attach()); err != nil {
		return fmt.Errorf("cannot undo all that a failed successor did: %w", err)
	}
	d.displaced = false
	return nil
}
