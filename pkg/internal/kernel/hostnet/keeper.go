package hostnet

import (
	"errors"
	"fmt"
	"reflect"
)

// keeper is an attached Host's memory of the node, and the passes that correct it.
type keeper struct {
	host     *Host
	programs Programs
	publish  func(*State) error
	pins     pins
	kernel   *kernel
	attacher attacher

	seen  inventory
	state *State
	// held are the hooks known to run this Host's programs.
	held map[hook]bool
	// faults holds, by link, why its hooks could not be read or set.
	faults map[int]error
	// routing is what the last pass put in place.
	routing routing
	// ruleless is true until the IPv4 rules are in place. eBPF steers nothing to them before.
	ruleless bool
	// leftOnLink counts the frontends that found no room in it.
	leftOnLink int
	// settled is true once a pass has succeeded: from then on a correction is a repair.
	settled bool
	// failed is true when the last pass stopped early, so that seen is not to be trusted.
	failed bool
}

func newKeeper(host *Host, programs Programs, publish func(*State) error) (*keeper, error) {
	kernel, err := openKernel()
	if err != nil {
		return nil, err
	}
	pins := pinsIn(host.options.PinDir)
	return &keeper{
		host: host, programs: programs, publish: publish,
		pins: pins, kernel: kernel, attacher: host.newAttacher(kernel, pins),
		held: map[hook]bool{}, faults: map[int]error{}, ruleless: true,
	}, nil
}

// pass corrects what c may have disturbed.
func (k *keeper) pass(c changes) error {
	c.all = c.all || k.failed
	err := k.correct(c)
	k.failed = err != nil
	k.settled = k.settled || err == nil
	return err
}

func (k *keeper) correct(c changes) error {
	if ipv6 := k.seen.ipv6; c.all || c.silent {
		k.seen.ipv6 = HasIPv6()
		c.all = c.all || k.seen.ipv6 != ipv6
	}
	if c.all || c.silent || k.seen.touchesTurn(c) {
		changed, err := k.keepTurn()
		if err != nil {
			return err
		}
		c.all = c.all || changed
	}
	c = k.seen.widen(c)
	if err := k.seen.refresh(k.kernel, c); err != nil {
		return err
	}
	surveyed := k.survey(c)
	if err := k.addRulesIfDue(); err != nil {
		return err
	}
	state := k.seen.describe(k.host.demand.nodeIPs())
	state.Ruleless = k.ruleless
	if !reflect.DeepEqual(state, k.state) {
		if err := k.publish(state); err != nil {
			return fmt.Errorf("tell eBPF about the node's links: %w", err)
		}
		k.state = state
	}

	// On a new node, packets must have somewhere to go before any is steered.
	// Later a fault in routing must not keep new links waiting.
	if !k.settled {
		if err := k.keepDelivery(c); err != nil {
			return err
		}
		return k.keepHooks(surveyed, c)
	}
	return errors.Join(k.keepHooks(surveyed, c), k.keepDelivery(c))
}

// keepDelivery looks after the way from a marked packet to the relay's socket.
func (k *keeper) keepDelivery(c changes) error {
	if c.all || c.silent {
		if err := k.keepLookup(); err != nil {
			return err
		}
	}
	if c.all || c.routing || c.demand || c.addresses {
		return k.keepRouting(c.all || c.routing)
	}
	return nil
}

// corrected notes a change that the keeper has made to the node.
func (k *keeper) corrected(part Part, what string) {
	if k.settled {
		k.host.repaired(part, what)
	}
}
