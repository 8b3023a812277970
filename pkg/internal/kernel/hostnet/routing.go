package hostnet

import (
	"errors"
	"maps"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/sluice-proxy/sluice/internal/model"
)

// RouteProtocol tells sluice's rules and routes from all others, in every release.
const RouteProtocol = 115

// The priorities of sluice's rules. The first four precede those of the CNIs,
// which send a pod's packets past the relay, and leave room for the rules that
// `ip rule add` puts before the first when it is given no priority.
const (
	prioritySkip = 6 + iota
	// PriorityDeliver is that of the rule that hands marked packets to the relay.
	PriorityDeliver
	priorityResume
	priorityOnLink
	// priorityLastResort follows the kernel's own last rule.
	priorityLastResort = 32768
)

// routing is a set of sluice's rules and routes.
type routing struct {
	rules  map[rule]bool
	routes map[routeKey]route
}

func newRouting() routing { return routing{rules: map[rule]bool{}, routes: map[routeKey]route{}} }

// addDelivery adds what makes the node accept marked packets as its own.
//
// The relay's sockets carry the mark too, and with src_valid_mark so does the
// kernel's check of a packet's source. Both look routes up as coming from lo, and
// jump over the rule that delivers, to one that does nothing.
func (r routing) addDelivery(family model.Family, mark uint32, table int) {
	r.rules[rule{family: family, priority: prioritySkip, fromNode: true, mark: mark, jump: priorityResume}] = true
	r.rules[rule{family: family, priority: PriorityDeliver, mark: mark, table: table}] = true
	r.rules[rule{family: family, priority: priorityResume}] = true
	r.routes[routeKey{table, netip.PrefixFrom(family.Unspecified(), 0)}] = route{local: true, link: loopbackIndex}
}

// addRulesIfDue ends the time without IPv4 rules, when a Service needs them or an
// earlier daemon's flows may. The first rule takes every route lookup of the node off
// the kernel's fast path, for good, so there is nothing to gain by removing them again.
//
// IPv6 always has its rules: only the relay can fragment for the node's own clients.
func (k *keeper) addRulesIfDue() error {
	if !k.ruleless {
		return nil
	}
	due := !k.host.options.RulesOnDemand || k.host.demand.needsIPv4Rules()
	if !due && !k.settled {
		inherited, err := k.kernel.ourRules(model.IPv4)
		if err != nil {
			return err
		}
		due = slices.ContainsFunc(inherited, func(r netlink.Rule) bool { return r.Priority == PriorityDeliver })
	}
	if !due {
		return nil
	}
	k.ruleless = false
	err := k.keepRouting(true)
	k.ruleless = err != nil
	return err
}

// keepRouting looks after sluice's rules and routes. Unless disturbed is set, it
// trusts the kernel to hold what the last pass left.
func (k *keeper) keepRouting(disturbed bool) error {
	options := k.host.options
	want := newRouting()
	complete := k.addClientRoutes(want)
	for _, family := range k.seen.families() {
		if family != model.IPv4 || !k.ruleless {
			want.addDelivery(family, options.Mark, options.Table)
		}
	}
	if !disturbed && maps.Equal(want.rules, k.routing.rules) && maps.Equal(want.routes, k.routing.routes) {
		return nil
	}
	// An earlier daemon's routes to frontends stay until all frontends are known.
	spared := 0
	if !complete {
		spared = options.Table + 1
	}
	var errs []error
	for _, family := range k.seen.families() {
		errs = append(errs, k.keepRoutes(family, want.routes, spared), k.keepRules(family, want.rules, spared))
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}
	k.routing = want
	return nil
}
