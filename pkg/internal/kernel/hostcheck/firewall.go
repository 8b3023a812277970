package hostcheck

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostnet"
)

// DroppingChain is a base chain of nftables, or of iptables over it, whose policy is to drop.
type DroppingChain struct {
	// Name holds the table's and the chain's. Hook is input, forward or output.
	Name, Hook string
}

// DroppingChains returns the chains that could drop sluice's traffic by default.
func DroppingChains() ([]DroppingChain, error) {
	chains, err := new(nftables.Conn).ListChains()
	if err != nil {
		return nil, fmt.Errorf("list the firewall's chains: %w", err)
	}
	hooks := map[nftables.ChainHook]string{*nftables.ChainHookInput: "input", *nftables.ChainHookForward: "forward", *nftables.ChainHookOutput: "output"}
	var dropping []DroppingChain
	for _, chain := range chains {
		if chain.Policy != nil && *chain.Policy == nftables.ChainPolicyDrop && chain.Hooknum != nil && hooks[*chain.Hooknum] != "" {
			dropping = append(dropping, DroppingChain{chain.Table.Name + " " + chain.Name, hooks[*chain.Hooknum]})
		}
	}
	return dropping, nil
}

// ReversePathFilters names the chains that check a packet's source against the routes, and make
// no exception for hostnet.TurnLink. The node's own packets enter there, and would fail the check.
func ReversePathFilters() ([]string, error) {
	conn := new(nftables.Conn)
	chains, err := conn.ListChains()
	if err != nil {
		return nil, fmt.Errorf("list the firewall's chains: %w", err)
	}
	var names []string
	for _, chain := range chains {
		// Calico checks only its pods' links.
		if strings.Contains(chain.Name, "cali") {
			continue
		}
		// A chain may have gone, or hold an expression that the library cannot read.
		rules, _ := conn.GetRules(chain.Table, chain)
		var steps []expr.Any
		for _, rule := range rules {
			steps = append(steps, rule.Exprs...)
		}
		if slices.ContainsFunc(steps, checksReversePath) && !slices.ContainsFunc(steps, namesTurnLink) {
			names = append(names, chain.Table.Name+" "+chain.Name)
		}
	}
	return names, nil
}

func checksReversePath(step expr.Any) bool {
	switch step := step.(type) {
	case *expr.Fib:
		return step.FlagSADDR && !step.ResultADDRTYPE
	case *expr.Match:
		return step.Name == "rpfilter"
	}
	return false
}

func namesTurnLink(step expr.Any) bool {
	comparison, ok := step.(*expr.Cmp)
	return ok && bytes.HasPrefix(comparison.Data, []byte(hostnet.TurnLink))
}
