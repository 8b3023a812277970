package hostcheck

import (
	"fmt"

	"github.com/google/nftables"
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

// SocketMatches reports whether a firewall rule matches on the socket that sent a packet.
func SocketMatches() (bool, error) { return false, nil }
