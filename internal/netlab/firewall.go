package netlab

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// The rules of a node's network plugin stand in "table inet cni".
var (
	cniTable = &nftables.Table{Family: nftables.TableFamilyINet, Name: "cni"}
	cniNAT   = &nftables.Chain{
		Table: cniTable, Name: "postrouting", Type: nftables.ChainTypeNAT,
		Hooknum: nftables.ChainHookPostrouting, Priority: nftables.ChainPriorityNATSource,
	}
	cniForward = &nftables.Chain{
		Table: cniTable, Name: "forward", Type: nftables.ChainTypeFilter,
		Hooknum: nftables.ChainHookForward, Priority: nftables.ChainPriorityFilter,
	}
)

// Masquerade hides traffic that leaves a pod network, as network plugins do:
//
//	ip saddr PODS ip daddr != PODS masquerade
func (ns *Namespace) Masquerade(pods ...netip.Prefix) error {
	return ns.changeRules("add the masquerade rule", func(conn *nftables.Conn) {
		conn.AddTable(cniTable)
		conn.AddChain(cniNAT)
		for _, prefix := range pods {
			conn.AddRule(&nftables.Rule{Table: cniTable, Chain: cniNAT, Exprs: slices.Concat(
				matchFamily(prefix.Addr()),
				matchAddress(source, expr.CmpOpEq, prefix),
				matchAddress(destination, expr.CmpOpNeq, prefix),
				[]expr.Any{&expr.Masq{}},
			)})
		}
	})
}

// DropInvalid makes forwarding stateful, as a node's firewall does:
//
//	ct state invalid counter drop
func (ns *Namespace) DropInvalid() error {
	return ns.changeRules("add the forward chain", func(conn *nftables.Conn) {
		conn.AddTable(cniTable)
		conn.AddChain(cniForward)
		conn.AddRule(&nftables.Rule{Table: cniTable, Chain: cniForward, Exprs: []expr.Any{
			&expr.Ct{Register: 1, Key: expr.CtKeySTATE},
			mask(binary.NativeEndian.AppendUint32(nil, expr.CtStateBitINVALID)),
			&expr.Cmp{Register: 1, Op: expr.CmpOpNeq, Data: make([]byte, 4)},
			&expr.Counter{},
			&expr.Verdict{Kind: expr.VerdictDrop},
		}})
	})
}

// InvalidDrops counts the packets that the rule of DropInvalid has dropped.
func (ns *Namespace) InvalidDrops() (uint64, error) {
	conn, err := nftables.New(nftables.WithNetNSFd(ns.FD()))
	if err != nil {
		return 0, err
	}
	rules, err := conn.GetRules(cniTable, cniForward)
	if err != nil {
		return 0, fmt.Errorf("read the forward chain in %s: %w", ns.name, err)
	}
	for _, rule := range rules {
		for _, expression := range rule.Exprs {
			if counter, ok := expression.(*expr.Counter); ok {
				return counter.Packets, nil
			}
		}
	}
	return 0, fmt.Errorf("read the forward chain in %s: the rule is gone", ns.name)
}

// SetSilent switches on or off a firewall that drops the namespace's own traffic, as if the machine had died. The
// namespace still answers ARP and neighbour discovery, so no router reports it unreachable.
func (ns *Namespace) SetSilent(silent bool) error {
	table := &nftables.Table{Family: nftables.TableFamilyINet, Name: "silence"}
	return ns.changeRules("set silence", func(conn *nftables.Conn) {
		conn.AddTable(table)
		conn.DelTable(table)
		if !silent {
			return
		}
		conn.AddTable(table)
		for name, hook := range map[string]*nftables.ChainHook{"input": nftables.ChainHookInput,
			"output": nftables.ChainHookOutput} {
			chain := conn.AddChain(&nftables.Chain{
				Table: table, Name: name, Type: nftables.ChainTypeFilter, Hooknum: hook,
				Priority: nftables.ChainPriorityFilter, Policy: new(nftables.ChainPolicyDrop),
			})
			conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: []expr.Any{
				&expr.Meta{Register: 1, Key: expr.MetaKeyL4PROTO},
				&expr.Cmp{Register: 1, Op: expr.CmpOpEq, Data: []byte{unix.IPPROTO_ICMPV6}},
				&expr.Verdict{Kind: expr.VerdictAccept},
			}})
		}
	})
}

func (ns *Namespace) changeRules(what string, change func(*nftables.Conn)) error {
	conn, err := nftables.New(nftables.WithNetNSFd(ns.FD()))
	if err == nil {
		change(conn)
		err = conn.Flush()
	}
	if err != nil {
		return fmt.Errorf("%s in %s: %w", what, ns.name, err)
	}
	return nil
}

// addressField is the place of an address in the IPv4 and the IPv6 header.
type addressField struct{ offset4, offset6 uint32 }

var (
	source      = addressField{12, 8}
	destination = addressField{16, 24}
)

func matchFamily(addr netip.Addr) []expr.Any {
	family := byte(unix.NFPROTO_IPV6)
	if addr.Is4() {
		family = unix.NFPROTO_IPV4
	}
	return []expr.Any{
		&expr.Meta{Register: 1, Key: expr.MetaKeyNFPROTO},
		&expr.Cmp{Register: 1, Op: expr.CmpOpEq, Data: []byte{family}},
	}
}

func matchAddress(field addressField, op expr.CmpOp, prefix netip.Prefix) []expr.Any {
	offset := field.offset6
	if prefix.Addr().Is4() {
		offset = field.offset4
	}
	network := ipNet(prefix.Masked())
	return []expr.Any{
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: uint32(len(network.IP))},
		mask(network.Mask),
		&expr.Cmp{Register: 1, Op: op, Data: network.IP},
	}
}

func mask(bits []byte) *expr.Bitwise {
	return &expr.Bitwise{
		SourceRegister: 1, DestRegister: 1, Len: uint32(len(bits)), Mask: bits, Xor: make([]byte, len(bits)),
	}
}
