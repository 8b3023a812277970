package daemon

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostcheck"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostnet"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/admin"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/flowlog"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

// tasks are goroutines that are stopped together.
type tasks struct {
	cancel  context.CancelFunc
	running sync.WaitGroup
}

func (c *tasks) stop() {
	if c.cancel != nil {
		c.cancel()
	}
	c.running.Wait()
}

// startTasks starts the goroutines that write the node's state, besides the controller.
func (d *daemon) startTasks() {
	ctx, cancel := context.WithCancel(context.Background())
	d.tasks.cancel = cancel
	d.tasks.running.Go(func() { d.keepNetwork(ctx) })
	d.tasks.running.Go(func() { d.watchTables(ctx) })
	d.tasks.running.Go(func() { d.data.Load().kernel.Run(ctx) })
	d.tasks.running.Go(func() { d.guardTable(ctx) })
	d.tasks.running.Go(func() { d.watchTableFaults(ctx) })
	d.tasks.running.Go(func() { d.watchFirewall(ctx) })
	d.tasks.running.Go(func() { d.removeFormat1(ctx) })
	d.tasks.running.Go(func() { d.watchDomain(ctx) })
	d.tasks.running.Go(func() { d.localhost.run(ctx) })
	d.tasks.running.Go(func() { d.watchForKubeProxy(ctx) })
}

// startFlowLog starts a task that runs until a successor has the node. It does not stop with the others when the
// takeover begins, since the successor may take longer to load its programs than eBPF keeps logging without a reader.
func (d *daemon) startFlowLog() {
	if d.flowLog == nil {
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	d.flowLogTask.cancel = cancel
	d.flowLogTask.running.Go(func() { d.logFlows(ctx) })
}

// every calls step at once and then at each interval, until it reports that it is done or ctx ends.
func every(ctx context.Context, interval time.Duration, step func() (done bool)) {
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for !step() {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
	}
}

// keepNetwork attaches to new links and repairs the node's network. If it cannot start, it reports the node as
// unhealthy and tries again each second.
func (d *daemon) keepNetwork(ctx context.Context) {
	every(ctx, time.Second, func() bool {
		err := d.reclaimNode()
		if err == nil {
			err = d.host.Run(ctx, func() { d.setOutage(nil) })
		}
		if err != nil {
			d.setOutage(err)
		}
		return err == nil
	})
}

func (d *daemon) setOutage(err error) {
	if err != nil {
		err = fmt.Errorf("new links are not served, and nothing is repaired: %w", err)
	}
	d.tracker.Outage(err != nil)
	if before := d.life.swapOutage(err); before == nil && err != nil {
		d.warn("LinkWatchFailed", err.Error()+"; trying again")
	}
}

// watchTables logs each time that one of the kernel's tables becomes nearly full.
func (d *daemon) watchTables(ctx context.Context) {
	var full map[string]bool
	every(ctx, time.Second, func() bool {
		was := full
		full = map[string]bool{}
		for _, fill := range d.data.Load().kernel.Fill() {
			full[fill.Name] = fill.NearlyFull()
			if full[fill.Name] && !was[fill.Name] {
				d.warn("TableNearlyFull", fill.Warning())
			}
		}
		return false
	})
}

func (d *daemon) guardTable(ctx context.Context) {
	every(ctx, time.Second, func() bool {
		err := d.data.Load().kernel.GuardTable(ctx, func() { d.host.CountRepair(hostnet.PartTable) })
		if err != nil {
			d.log.Warn("cannot watch the nftables table", "error", err)
		}
		return err == nil
	})
}

// watchTableFaults turns load balancers away while the nftables table stays out of place. One failed write, which the
// next repair may make good, does not count.
func (d *daemon) watchTableFaults(ctx context.Context) {
	failedBefore := false
	every(ctx, time.Second, func() bool {
		failed := d.tableErr() != nil
		d.tracker.Untranslated(failed && failedBefore)
		failedBefore = failed
		return false
	})
}

func (d *daemon) watchFirewall(ctx context.Context) {
	every(ctx, time.Second, func() bool {
		d.checkFirewall()
		return false
	})
}

// checkFirewall tells eBPF of the rules that the relay or the bypass would mislead. If the firewall cannot be read, it
// assumes that there are some.
func (d *daemon) checkFirewall() {
	found, err := hostcheck.WatchFirewall()
	sockets, meters := err != nil || len(found.Sockets) > 0, err != nil || len(found.Meters) > 0
	if err := errors.Join(err, d.data.Load().kernel.SetFirewall(sockets, meters)); err != nil {
		d.log.Warn("cannot check the firewall's rules", "error", err)
	}
}

// removeFormat1 takes away the link and the routing rules of that format, once no flow needs them.
func (d *daemon) removeFormat1(ctx context.Context) {
	every(ctx, time.Second, func() bool {
		if d.data.Load().kernel.HasFormat1() {
			return false
		}
		err := d.host.RemoveFormat1()
		if err != nil {
			d.log.Warn("cannot remove what the first release left on the node", "error", err)
		}
		return err == nil
	})
}

func (d *daemon) logFlows(ctx context.Context) {
	follower := flowlog.Follower{
		PinDir: d.pinDir, Filter: &d.config.FlowFilter, Node: d.config.Settings.NodeName,
		Owners: func(_ context.Context, subjects []admin.Subject) ([]report.Owner, error) {
			return d.catalog.Owners(subjects), nil
		},
		Resume: true, Lost: &d.lostEvents,
	}
	every(ctx, time.Second, func() bool {
		err := follower.Run(ctx, d.flowLog)
		if err != nil {
			d.log.Warn("cannot write the flow log", "error", err)
		}
		return err == nil
	})
}
