package hostcheck

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/internal/xtables"
)

// Chain names a chain of the node's firewall.
type Chain struct {
	// Family is spelt as nft spells it: ip, ip6, inet and so on.
	Family      string
	Table, Name string
	// Legacy is true for iptables-legacy, and false for nftables and iptables-nft.
	Legacy bool
}

func (c Chain) String() string {
	if c.Legacy {
		return fmt.Sprintf("%stables-legacy %s %s", c.Family, c.Table, c.Name)
	}
	return fmt.Sprintf("%s %s %s", c.Family, c.Table, c.Name)
}

// Firewall lists the chains that make sluice behave unlike kube-proxy. Those of sluice's own table are left out.
type Firewall struct {
	// Sockets have a rule that matches on the socket that sent a packet.
	Sockets []Chain
	// Meters have a rule that limits the rate or the amount of forwarded packets, or reads their payload.
	Meters []Chain
	// Zones have a rule that sets or matches a conntrack zone.
	Zones []Chain
	// Priority have a rule that sets or matches skb->priority while that may hold sluice's tag.
	Priority []Chain
	// DropForwarded are the base chains that drop forwarded IP packets by default.
	DropForwarded []Chain
}

// ReadFirewall reads every rule of nftables, iptables-nft and iptables-legacy.
func ReadFirewall() (*Firewall, error) { return (&ruleWatch{now: time.Now}).firewall() }

// merge returns all that the readings have found, in order and with each chain once.
func merge(readings ...*Firewall) *Firewall {
	all := new(Firewall)
	for _, f := range readings {
		for i, chains := range all.lists() {
			*chains = sortedSet(append(*chains, *f.lists()[i]...))
		}
	}
	return all
}

func (f *Firewall) lists() []*[]Chain {
	return []*[]Chain{&f.Sockets, &f.Meters, &f.Zones, &f.Priority, &f.DropForwarded}
}

func (f *Firewall) addNftChains(s *nftSocket) error {
	chains, bases, err := s.foreignChains()
	if err != nil {
		return err
	}
	for _, base := range bases {
		if base.dropsForwarded() {
			f.DropForwarded = append(f.DropForwarded, base.export())
		}
	}
	var withPriority, withMeters []nftChain
	for _, chain := range chains {
		found, err := s.traits(chain)
		if err != nil {
			return err
		}
		f.add(chain.export(), found&^(usesPriority|metersPackets))
		if found&usesPriority != 0 {
			withPriority = append(withPriority, chain)
		}
		if found&metersPackets != 0 {
			withMeters = append(withMeters, chain)
		}
	}
	priority, priorityErr := s.keepReachable(withPriority, bases, baseChain.seesTag)
	meters, metersErr := s.keepReachable(withMeters, bases, baseChain.seesForwarded)
	f.Priority, f.Meters = append(f.Priority, priority...), append(f.Meters, meters...)
	return errors.Join(priorityErr, metersErr)
}

func (f *Firewall) addLegacyTable(table xtables.Table) (xtables.Summary, error) {
	return table.EachEntry(func(entry xtables.Entry) {
		found := legacyTraits(&entry)
		if !seesTag(table, &entry) {
			found &^= usesPriority
		}
		if !seesForwarded(table, &entry) {
			found &^= metersPackets
		}
		f.add(legacyChain(table, entry.Chain), found)
		if dropsForwarded(&entry) {
			f.DropForwarded = append(f.DropForwarded, legacyChain(table, entry.Chain))
		}
	})
}

func (f *Firewall) add(chain Chain, found traits) {
	if found&matchesSocket != 0 {
		f.Sockets = append(f.Sockets, chain)
	}
	if found&usesZone != 0 {
		f.Zones = append(f.Zones, chain)
	}
	if found&metersPackets != 0 {
		f.Meters = append(f.Meters, chain)
	}
	if found&usesPriority != 0 {
		f.Priority = append(f.Priority, chain)
	}
}

func sortedSet(chains []Chain) []Chain {
	slices.SortFunc(chains, func(a, b Chain) int { return cmp.Compare(a.String(), b.String()) })
	return slices.Compact(chains)
}
