package hostcheck

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// nftChain identifies a chain of nftables or of iptables-nft.
type nftChain struct {
	family      uint8
	table, name string
}

var familyNames = map[uint8]string{
	unix.NFPROTO_IPV4: "ip", unix.NFPROTO_IPV6: "ip6", unix.NFPROTO_INET: "inet",
	unix.NFPROTO_ARP: "arp", unix.NFPROTO_BRIDGE: "bridge", unix.NFPROTO_NETDEV: "netdev",
}

func (c nftChain) export() Chain {
	return Chain{Family: familyNames[c.family], Table: c.table, Name: c.name}
}

// foreignChains lists the chains of every table but sluice's, and again those of them that are base chains.
func (s *nftSocket) foreignChains() (chains []nftChain, bases []baseChain, err error) {
	request := nftRequest(unix.NFT_MSG_GETCHAIN, unix.NLM_F_DUMP, unix.AF_UNSPEC)
	err = s.ask(request, func(family uint8, reply attributes) {
		chain := nftChain{family, string(reply.text(unix.NFTA_CHAIN_TABLE)), string(reply.text(unix.NFTA_CHAIN_NAME))}
		if chain.family == unix.NFPROTO_INET && chain.table == "sluice" {
			return
		}
		chains = append(chains, chain)
		if reply.find(unix.NFTA_CHAIN_HOOK) != nil {
			bases = append(bases, newBaseChain(chain, reply))
		}
	})
	if err != nil {
		return nil, nil, fmt.Errorf("list chains: %w", err)
	}
	return chains, bases, nil
}

// list passes on what a request about a chain finds. What has just been deleted counts as empty.
func (s *nftSocket) list(c nftChain, operation int, visit func(attributes), filter ...*nl.RtAttr) error {
	request := nftRequest(operation, unix.NLM_F_DUMP, c.family, filter...)
	err := s.ask(request, func(_ uint8, reply attributes) { visit(reply) })
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("read chain %s: %w", c.export(), err)
	}
	return nil
}

// eachRule passes on the list of expressions of each of a chain's rules.
//
// Rules are dumped chain by chain, because for each datagram of a dump the kernel walks the rules from the start again.
// For a whole table of 100,000 rules, that takes seconds.
func (s *nftSocket) eachRule(c nftChain, visit func(expressions attributes)) error {
	return s.list(c, unix.NFT_MSG_GETRULE, func(rule attributes) { visit(rule.find(unix.NFTA_RULE_EXPRESSIONS)) },
		textAttribute(unix.NFTA_RULE_TABLE, c.table), textAttribute(unix.NFTA_RULE_CHAIN, c.name))
}

// eachExpression passes on the name and the attributes of each expression of a chain's rules.
func (s *nftSocket) eachExpression(c nftChain, visit func(name []byte, data attributes)) error {
	return s.eachRule(c, func(expressions attributes) {
		for _, expression := range expressions.all() {
			visit(expression.text(unix.NFTA_EXPR_NAME), expression.find(unix.NFTA_EXPR_DATA))
		}
	})
}

func (s *nftSocket) traits(c nftChain) (found traits, err error) {
	err = s.eachRule(c, func(expressions attributes) {
		var rule traits
		for _, expression := range expressions.all() {
			rule |= expressionTraits(expression.text(unix.NFTA_EXPR_NAME), expression.find(unix.NFTA_EXPR_DATA))
		}
		found |= rule.ofWholeRule()
	})
	return found, err
}

// keepReachable returns those of the chains to which some base chain that passes the test leads.
func (s *nftSocket) keepReachable(chains []nftChain, bases []baseChain, test func(baseChain) bool) (kept []Chain, err error) {
	// Following the jumps reads the rules a second time, which most firewalls are spared.
	if len(chains) == 0 {
		return nil, nil
	}
	var starts []nftChain
	for _, base := range bases {
		if test(base) {
			starts = append(starts, base.nftChain)
		}
	}
	reached, err := s.reachableFrom(starts)
	for _, chain := range chains {
		if reached[chain] {
			kept = append(kept, chain.export())
		}
	}
	return kept, err
}

// reachableFrom returns the given chains, and all that their jumps, gotos and verdict maps lead to.
func (s *nftSocket) reachableFrom(pending []nftChain) (map[nftChain]bool, error) {
	reached := map[nftChain]bool{}
	for len(pending) > 0 {
		chain := pending[0]
		pending = pending[1:]
		if reached[chain] {
			continue
		}
		reached[chain] = true
		next, err := s.calledBy(chain)
		if err != nil {
			return nil, err
		}
		pending = append(pending, next...)
	}
	return reached, nil
}

func (s *nftSocket) calledBy(c nftChain) (called []nftChain, err error) {
	addVerdict := func(value attributes) {
		if name := value.find(unix.NFTA_DATA_VERDICT).text(unix.NFTA_VERDICT_CHAIN); len(name) > 0 {
			called = append(called, nftChain{c.family, c.table, string(name)})
		}
	}
	verdictMaps := map[string]bool{}
	err = s.eachExpression(c, func(name []byte, data attributes) {
		switch {
		case string(name) == "immediate":
			addVerdict(data.find(unix.NFTA_IMMEDIATE_DATA))
		case string(name) == "lookup" && data.number(unix.NFTA_LOOKUP_DREG) == unix.NFT_REG_VERDICT:
			verdictMaps[string(data.text(unix.NFTA_LOOKUP_SET))] = true
		}
	})
	for name := range verdictMaps {
		if err != nil {
			break
		}
		err = s.list(c, unix.NFT_MSG_GETSETELEM, func(reply attributes) {
			for _, element := range reply.find(unix.NFTA_SET_ELEM_LIST_ELEMENTS).all() {
				addVerdict(element.find(unix.NFTA_SET_ELEM_DATA))
			}
		}, textAttribute(unix.NFTA_SET_ELEM_LIST_TABLE, c.table), textAttribute(unix.NFTA_SET_ELEM_LIST_SET, name))
	}
	return called, err
}
