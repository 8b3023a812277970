package demo

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/sluice-proxy/sluice/internal/netlab"
)

// block is a firewall rule that drops a frontend's packets before conntrack and DNAT see them:
//
//	type filter hook prerouting priority raw
//	ip daddr ADDRESS th dport PORT counter drop
type block struct {
	conn  *nftables.Conn
	chain *nftables.Chain
}

func addBlock(node *netlab.Namespace, frontend netip.AddrPort) (*block, error) {
	const destinationOffset, portOffset = 16, 2
	conn, err := nftables.New(nftables.WithNetNSFd(node.FD()))
	if err != nil {
		return nil, fmt.Errorf("open nftables: %w", err)
	}
	table := conn.AddTable(&nftables.Table{Family: nftables.TableFamilyIPv4, Name: "firewall"})
	chain := conn.AddChain(&nftables.Chain{
		Table: table, Name: "prerouting", Type: nftables.ChainTypeFilter,
		Hooknum: nftables.ChainHookPrerouting, Priority: nftables.ChainPriorityRaw,
	})
	conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: []expr.Any{
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: destinationOffset, Len: 4},
		&expr.Cmp{Register: 1, Op: expr.CmpOpEq, Data: frontend.Addr().AsSlice()},
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: portOffset, Len: 2},
		&expr.Cmp{Register: 1, Op: expr.CmpOpEq, Data: binary.BigEndian.AppendUint16(nil, frontend.Port())},
		&expr.Counter{},
		&expr.Verdict{Kind: expr.VerdictDrop},
	}})
	if err := conn.Flush(); err != nil {
		return nil, fmt.Errorf("add the firewall rule: %w", err)
	}
	return &block{conn: conn, chain: chain}, nil
}

// dropped returns the number of packets that the rule has dropped.
func (b *block) dropped() (uint64, error) {
	rules, err := b.conn.GetRules(b.chain.Table, b.chain)
	if err != nil {
		return 0, fmt.Errorf("read the firewall rule: %w", err)
	}
	for _, rule := range rules {
		for _, expression := range rule.Exprs {
			if counter, ok := expression.(*expr.Counter); ok {
				return counter.Packets, nil
			}
		}
	}
	return 0, errors.New("the firewall rule is gone")
}

func (b *block) remove() error {
	b.conn.DelTable(b.chain.Table)
	if err := b.conn.Flush(); err != nil {
		return fmt.Errorf("remove the firewall rule: %w", err)
	}
	return nil
}
