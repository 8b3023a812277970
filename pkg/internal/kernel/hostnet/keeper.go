package hostnet

import (
	"errors"
	"fmt"
	"net/netip"
	"reflect"
)

// keeper holds what an attached Host knows of the node's network, and runs the passes that correct it.
type keeper struct {
	host     *Host
	programs Programs
	publish  func(*State) error
	pins     pins
	kernel   *kernel
	attacher attacher
	node     *namespace
	relay    *inside

	seen  inventory
	state *State
	// held are the hooks known to run this Host's programs.
	held map[hook]bool
	// faults holds, by link, why its hooks could not be read or set.
	faults map[int]error
	// routes are what the last pass put in place, and routesComplete is true if it knew every frontend.
	routes         map[netip.Prefix]route
	routesComplete bool
	// format1Ended is true once the flows of format 1 no longer need their routes.
	format1Ended bool
	// settled is true once a pass has succeeded: from then on a correction is a repair.
	settled bool
	// failed is true when the last pass stopped early, so that seen is not to be trusted.
	failed bool
}

func newKeeper(host *Host, programs Programs, relayNamespace int, publish func(*State) error) (*keeper, error) {
	k := &keeper{
		host: host, programs: programs, publish: publish, pins: pinsIn(host.options.PinDir),
		held: map[hook]bool{}, faults: map[int]error{},
	}
	if err := k.open(relayNamespace); err != nil {
		k.close()
		return nil, err
	}
	k.attacher = host.newAttacher(k.kernel, k.pins)
	return k, nil
}

func (k *keeper) open(relayNamespace int) (err error) {
	k.kernel, err = openKernel()
	if err != nil {
		return err
	}
	k.node, err = ownNamespace()
	if err != nil {
		return fmt.Errorf("open the node's namespace: %w", err)
	}
	k.relay, err = openInside(relayNamespace)
	if err != nil {
		return fmt.Errorf("open the relay's namespace: %w", err)
	}
	// The relay's routing delivers locally or sends everything to InnerLink. On the node, that would cut off the
	// network.
	if k.relay.inode == k.node.inode {
		return errors.New("the relay's namespace is the node's own")
	}
	return nil
}

func (k *keeper) close() {
	if k.kernel != nil {
		k.kernel.close()
	}
	if k.node != nil {
		_ = k.node.Close()
	}
	if k.relay != nil {
		k.relay.close()
	}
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
	if c.all || c.silent {
		hadIPv6 := k.seen.ipv6
		k.seen.readSettings()
		c.all = c.all || k.seen.ipv6 != hadIPv6
	}
	if c.all || c.silent || k.seen.touchesRelay(c) {
		changed, err := k.keepRelayLink()
		if err != nil {
			return err
		}
		c.all = c.all || changed
	}
	c = k.seen.widen(c)
	c.routing = c.routing || k.routesUse(c.links)
	if err := k.seen.refresh(k.kernel, c); err != nil {
		return err
	}
	surveyed := k.survey(c)
	state := k.seen.describe(k.host.demand.nodeIPs())
	if !reflect.DeepEqual(state, k.state) {
		if err := k.publish(state); err != nil {
			return fmt.Errorf("tell eBPF about the node's links: %w", err)
		}
		k.state = state
	}

	// In the first pass, set up socket lookups and routes before the tc programs start to steer packets to them. In
	// later passes attach first, so that a routing error does not leave new links without programs.
	if !k.settled {
		if err := k.keepDelivery(c); err != nil {
			return err
		}
		return k.keepHooks(surveyed, c)
	}
	return errors.Join(k.keepHooks(surveyed, c), k.keepDelivery(c))
}

// keepDelivery looks after the socket lookups and the routes.
func (k *keeper) keepDelivery(c changes) error {
	if c.all || c.silent {
		if err := k.keepLookups(); err != nil {
			return err
		}
	}
	if c.all || c.routing || c.demand || c.addresses {
		return k.keepRoutes(c.all || c.routing)
	}
	return nil
}

// corrected notes a change that the keeper has made to the node.
func (k *keeper) corrected(part Part, what string) {
	if k.settled {
		k.host.repaired(part, what)
	}
}
