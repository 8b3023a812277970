package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostcheck"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/kubeproxy"
)

// No one serves new flows between the removal of kube-proxy's rules and the next
// look, so a daemon that stands by looks often.
const (
	servingPoll = 2 * time.Second
	standbyPoll = 50 * time.Millisecond
)

// watchForKubeProxy is the only task that switches between serving and standing by.
func (d *daemon) watchForKubeProxy(ctx context.Context) {
	absence := kubeProxyAbsence{lastSeen: time.Now()}
	for {
		wait := servingPoll
		if d.life.read().standby != "" {
			wait = standbyPoll
		}
		select {
		case <-ctx.Done():
			return
		case answer := <-d.removals:
			removed, err := d.removeKubeProxyRules()
			answer <- removal{removed, err}
		case <-time.After(wait):
		}
		if err := d.checkForKubeProxy(); err != nil {
			d.log.Warn("cannot switch between serving and standing by", "error", err)
		}
		if d.config.RemoveKubeProxyRules && absence.isDue(d.life.read().standby != "", d.kubeProxyRuns, time.Now()) {
			if _, err := d.removeKubeProxyRules(); err != nil {
				d.warn("KubeProxyRulesStay", err.Error())
				absence.retry(time.Now())
			}
		}
	}
}

// kubeProxyAbsence decides when --remove-kube-proxy-rules acts.
type kubeProxyAbsence struct {
	lastSeen, lastLook time.Time
	// acted is true from a removal until kube-proxy is seen again. One that runs on other ports would
	// write its rules again after each removal, and is then left alone.
	acted bool
}

const (
	// stoppedAfter outlasts the restart of a container.
	stoppedAfter = 3 * time.Second
	// rebindInterval is how long kube-proxy waits before it tries again to listen on a port.
	rebindInterval = 5 * time.Second
	lookInterval   = 500 * time.Millisecond
)

func (a *kubeProxyAbsence) isDue(standingBy bool, runs func() error, now time.Time) bool {
	switch {
	case !standingBy:
		// A kube-proxy that returns now finds its ports taken, and does not show on them until it tries again.
		a.lastSeen = now.Add(servingPoll + rebindInterval)
		return false
	case now.Sub(a.lastLook) < lookInterval:
		return false
	}
	a.lastLook = now
	if runs() != nil {
		a.lastSeen, a.acted = now, false
	}
	due := !a.acted && now.Sub(a.lastSeen) >= stoppedAfter
	a.acted = a.acted || due
	return due
}

// retry makes a removal that has failed due again, after the usual wait.
func (a *kubeProxyAbsence) retry(now time.Time) { a.lastSeen, a.acted = now, false }

// kubeProxyRuns says why kube-proxy may be running, or returns nil. A daemon that stands by leaves it its ports, and
// can see nothing else of its process.
func (d *daemon) kubeProxyRuns() error {
	ports, err := hostcheck.ListeningPorts()
	if err != nil {
		return fmt.Errorf("cannot tell whether kube-proxy has stopped: %w", err)
	}
	for _, server := range d.config.KubeProxyServers {
		if server.IsValid() && ports[server.Port()] {
			return fmt.Errorf("kube-proxy seems to be running, since port %d is in use: stop it first", server.Port())
		}
	}
	return nil
}

// removal is the outcome of removing kube-proxy's rules.
type removal struct {
	removed []string
	err     error
}

func (d *daemon) requestRemoval(ctx context.Context) ([]string, error) {
	const timeout = 5 * time.Second
	answer := make(chan removal, 1)
	select {
	case d.removals <- answer:
		outcome := <-answer
		return outcome.removed, outcome.err
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-time.After(timeout):
		return nil, fmt.Errorf("the daemon cannot take the node yet: %w",
			cmp.Or(d.ready(), errors.New("it is being replaced")))
	}
}

// removeKubeProxyRules takes the new flows first, so that none falls between the two
// proxies. sluice's chains come before kube-proxy's.
func (d *daemon) removeKubeProxyRules() (removed []string, err error) {
	leftovers, err := hostcheck.KubeProxyRules()
	if err != nil || len(leftovers) == 0 {
		return nil, err
	}
	if err := errors.Join(d.standByFor(leftovers), d.kubeProxyRuns()); err != nil {
		return nil, err
	}
	if err := d.data.Load().kernel.StandBy(false); err != nil {
		return nil, err
	}
	if err := errors.Join(kubeproxy.RemoveRules(), d.checkForKubeProxy()); err != nil {
		return nil, fmt.Errorf("cannot remove kube-proxy's rules, so try `kube-proxy --cleanup`: %w", err)
	}
	d.log.Info("removed the rules of a kube-proxy that has stopped", "rules", strings.Join(leftovers, ", "))
	return leftovers, nil
}

// checkForKubeProxy makes the daemon stand by for as long as kube-proxy has rules on the node.
func (d *daemon) checkForKubeProxy() error {
	leftovers, err := hostcheck.KubeProxyRules()
	if err != nil {
		d.log.Warn("cannot look for kube-proxy's rules", "error", err)
		// The nftables table is switched on only here, so carry on as before.
		return d.data.Load().kernel.StandBy(d.life.read().standby != "")
	}
	return d.standByFor(leftovers)
}

func (d *daemon) standByFor(leftovers []string) error {
	if err := d.data.Load().kernel.StandBy(len(leftovers) > 0); err != nil {
		return err
	}
	d.noteKubeProxy(leftovers)
	return nil
}

// noteKubeProxy leaves kube-proxy its ports while it has rules on the node.
func (d *daemon) noteKubeProxy(leftovers []string) {
	reason := describeLeftovers(leftovers)
	was := d.life.swapStandby(reason)
	switch {
	case was == "" && reason != "":
		d.warn("StandingBy", reason)
		d.sites.standBy(true)
	case was != "" && reason == "":
		d.log.Info("kube-proxy's rules are gone, so sluice takes new flows")
		d.sites.standBy(false)
	}
}

func describeLeftovers(leftovers []string) string {
	if len(leftovers) == 0 {
		return ""
	}
	return fmt.Sprintf("standing by, because kube-proxy has rules on this node (%s): "+
		"stop it, then run `sluice remove-kube-proxy-rules` or `kube-proxy --cleanup`", strings.Join(leftovers, ", "))
}
