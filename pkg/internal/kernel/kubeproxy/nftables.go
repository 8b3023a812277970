package kubeproxy

import (
	"errors"
	"fmt"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/internal/xtables"
)

// changesPerTransaction keeps a transaction and its acknowledgements within a socket's default buffers.
const changesPerTransaction = 128

// removeFromNftables is for the nftables mode, and for iptables-nft.
func removeFromNftables() error {
	conn, err := nftables.New()
	if err != nil {
		return err
	}
	tables, err := conn.ListTables()
	for _, table := range tables {
		switch {
		case table.Family != nftables.TableFamilyIPv4 && table.Family != nftables.TableFamilyIPv6:
		case table.Name == "kube-proxy":
			conn.DelTable(table)
			err = errors.Join(err, conn.Flush())
		case slices.Contains(iptablesTables, table.Name):
			err = errors.Join(err, removeChains(conn, table))
		}
	}
	if err != nil {
		return fmt.Errorf("change nftables: %w", err)
	}
	return nil
}

func removeChains(conn *nftables.Conn, table *nftables.Table) error {
	chains, err := conn.ListChainsOfTableFamily(table.Family)
	if err != nil {
		return err
	}
	chains = slices.DeleteFunc(chains, func(c *nftables.Chain) bool { return c.Table.Name != table.Name })
	var names []string
	for _, chain := range chains {
		names = append(names, chain.Name)
	}
	rules, jumps, err := foreignJumps(conn, table, chains)
	if err != nil {
		return err
	}
	doomed := chooseChains(names, jumps)
	for i, jump := range jumps {
		if doomed[jump.To] && !doomed[jump.From] {
			err = errors.Join(err, conn.DelRule(rules[i]))
		}
	}
	if err := errors.Join(err, conn.Flush()); err != nil {
		return err
	}
	// A chain can go only when no rule leads to it, so all are emptied first.
	chains = slices.DeleteFunc(chains, func(c *nftables.Chain) bool { return !doomed[c.Name] })
	for _, change := range []func(*nftables.Chain){conn.FlushChain, conn.DelChain} {
		for some := range slices.Chunk(chains, changesPerTransaction) {
			for _, chain := range some {
				change(chain)
			}
			if err := conn.Flush(); err != nil {
				return err
			}
		}
	}
	return nil
}

// foreignJumps returns the rules outside kube-proxy's chains that jump, and for each where to.
func foreignJumps(
	conn *nftables.Conn, table *nftables.Table, chains []*nftables.Chain,
) (rules []*nftables.Rule, jumps []xtables.Jump, err error) {
	for _, chain := range chains {
		if isOwn(chain.Name) {
			continue
		}
		all, err := conn.GetRules(table, chain)
		if err != nil {
			return nil, nil, fmt.Errorf("read chain %s: %w", chain.Name, err)
		}
		for _, rule := range all {
			for _, expression := range rule.Exprs {
				if verdict, ok := expression.(*expr.Verdict); ok && verdict.Chain != "" {
					rules, jumps = append(rules, rule), append(jumps, xtables.Jump{From: chain.Name, To: verdict.Chain})
				}
			}
		}
	}
	return rules, jumps, nil
}
