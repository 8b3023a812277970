package hostnet

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/internal/nlquery"
)

// rule is a policy routing rule, in a form that can be compared. One with
// neither table nor jump does nothing.
type rule struct {
	family   model.Family
	priority int
	// fromNode selects the node's own lookups.
	fromNode bool
	mark     uint32
	target
	table, jump int
}

func (r rule) String() string { return fmt.Sprintf("%s rule %d", r.family, r.priority) }

func (r rule) toNetlink() *netlink.Rule {
	n := netlink.NewRule()
	n.Family, n.Priority, n.Protocol = nlquery.AddressFamily(r.family), r.priority, RouteProtocol
	n.Table, n.Dst, n.IPProto = r.table, toIPNet(r.to), int(r.protocol)
	if r.fromNode {
		n.IifName = "lo"
	}
	if r.mark != 0 {
		n.Mark, n.Mask = r.mark, &r.mark
	}
	if r.port != 0 {
		n.Dport = netlink.NewRulePortRange(r.port, r.port)
	}
	if r.jump != 0 {
		n.Goto = r.jump
	} else if r.table == 0 {
		n.Type = unix.FR_ACT_NOP
	}
	return n
}

func ruleOf(family model.Family, n *netlink.Rule) rule {
	r := rule{
		family: family, priority: n.Priority, fromNode: n.IifName == "lo", mark: n.Mark,
		target: target{to: toPrefix(n.Dst), protocol: model.Protocol(n.IPProto)},
		table:  n.Table, jump: max(n.Goto, 0),
	}
	if n.Dport != nil {
		r.port = n.Dport.Start
	}
	return r
}

// ourRules lists the rules of any release of sluice.
func (k *kernel) ourRules(family model.Family) ([]netlink.Rule, error) {
	rules, err := nlquery.Dump("routing rules", func() ([]netlink.Rule, error) { return k.RuleList(nlquery.AddressFamily(family)) })
	if errors.Is(err, unix.EAFNOSUPPORT) {
		return nil, nil
	}
	var ours []netlink.Rule
	for _, r := range rules {
		if r.Protocol == RouteProtocol && r.Family == nlquery.AddressFamily(family) {
			ours = append(ours, r)
		}
	}
	return ours, err
}

func (k *kernel) deleteRule(r *netlink.Rule) error {
	if err := k.RuleDel(r); err != nil && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("delete routing rule %d: %w", r.Priority, err)
	}
	return nil
}

// keepRules adds the missing rules of a family, then deletes those that are not
// wanted and do not lead to the table spared.
func (k *keeper) keepRules(family model.Family, want map[rule]bool, spared int) error {
	listed, err := k.kernel.ourRules(family)
	if err != nil {
		return err
	}
	have := map[rule]bool{}
	for i := range listed {
		have[ruleOf(family, &listed[i])] = true
	}
	for r := range want {
		if r.family != family || have[r] {
			continue
		}
		if err := k.kernel.RuleAdd(r.toNetlink()); err != nil {
			return fmt.Errorf("add %s: %w", r, err)
		}
		if k.routing.rules[r] {
			k.corrected(PartRule, r.String())
		}
	}
	for i := range listed {
		if r := ruleOf(family, &listed[i]); want[r] || spared != 0 && r.table == spared {
			continue
		}
		if err := k.kernel.deleteRule(&listed[i]); err != nil {
			return err
		}
	}
	return nil
}
