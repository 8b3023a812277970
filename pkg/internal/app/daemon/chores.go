package daemon

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostcheck"
)

// No one serves new flows between the removal of kube-proxy's rules and the next
// look, so a daemon that stands by looks often.
const (
	servingPoll = 2 * time.Second
	standbyPoll = 50 * time.Millisecond
)

// chores are the goroutines that write the node's state, besides the controller.
type chores struct {
	cancel  context.CancelFunc
	running sync.WaitGroup
}

func (c *chores) stop() {
	if c.cancel != nil {
		c.cancel()
	}
	c.running.Wait()
}

func (d *daemon) startChores() {
	ctx, cancel := context.WithCancel(context.Background())
	d.chores.cancel = cancel
	d.chores.running.Go(func() {
		if err := d.host.Run(ctx); err != nil {
			d.warn("LinkWatchFailed", "new links will not be served: "+err.Error())
		}
	})
	d.chores.running.Go(func() { d.data.Load().kernel.Run(ctx) })
	d.chores.running.Go(func() { d.localhost.run(ctx) })
	d.chores.running.Go(func() { d.watchForKubeProxy(ctx) })
}

func (d *daemon) watchForKubeProxy(ctx context.Context) {
	for reclaimed := false; ; {
		wait := servingPoll
		if d.state.standbyReason() != "" {
			wait, reclaimed = standbyPoll, false
		} else if !reclaimed {
			reclaimed = d.reclaimUDP()
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(wait):
		}
		if err := d.checkForKubeProxy(); err != nil {
			d.log.Warn("cannot switch between serving and standing by", "error", err)
		}
	}
}

func (d *daemon) reclaimUDP() bool {
	switch count, err := d.data.Load().kernel.ReclaimUDP(); {
	case err != nil:
		d.log.Warn("cannot clear kube-proxy's UDP conntrack entries", "error", err)
		return false
	case count > 0:
		d.log.Info("took over UDP flows from kube-proxy", "flows", count)
	}
	return true
}

// checkForKubeProxy makes the daemon stand by for as long as kube-proxy has rules on the node.
func (d *daemon) checkForKubeProxy() error {
	leftovers, err := hostcheck.KubeProxyRules()
	if err != nil {
		d.log.Warn("cannot look for kube-proxy's rules", "error", err)
		return nil
	}
	if err := d.data.Load().kernel.StandBy(len(leftovers) > 0); err != nil {
		return err
	}
	reason := describeLeftovers(leftovers)
	was := d.state.standbyReason()
	d.state.setStandbyReason(reason)
	switch {
	case was == "" && reason != "":
		d.warn("StandingBy", reason)
		d.sites.standBy(true)
	case was != "" && reason == "":
		d.log.Info("kube-proxy's rules are gone, so sluice takes new flows")
		d.sites.standBy(false)
	}
	return nil
}

func describeLeftovers(leftovers []hostcheck.Leftover) string {
	if len(leftovers) == 0 {
		return ""
	}
	found := make([]string, len(leftovers))
	for i, leftover := range leftovers {
		found[i] = leftover.Name
	}
	return fmt.Sprintf("standing by, because kube-proxy has rules on this node (%s): stop it, then run `%s`", strings.Join(found, ", "), leftovers[0].Remove)
}
