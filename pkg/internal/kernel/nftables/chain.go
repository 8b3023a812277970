package nftables

import (
	"cmp"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

type chain struct {
	name string
	// hook is nil unless this is a base chain.
	hook  *hook
	rules []rule
}

type hook struct {
	number   uint32
	priority int32
}

type rule struct {
	comment     string
	expressions clause
}

func (c *chain) add(comment string, clauses ...clause) {
	c.rules = append(c.rules, rule{comment, slices.Concat(clauses...)})
}

func (c *chain) declare(b *batch) {
	b.begin(unix.NFT_MSG_NEWCHAIN, unix.NLM_F_CREATE)
	b.text(unix.NFTA_CHAIN_NAME, c.name)
	if c.hook == nil {
		return
	}
	b.text(unix.NFTA_CHAIN_TYPE, "nat")
	b.number(unix.NFTA_CHAIN_POLICY, uint32(expr.VerdictAccept))
	start := b.nest(unix.NFTA_CHAIN_HOOK)
	b.number(unix.NFTA_HOOK_HOOKNUM, c.hook.number)
	b.number(unix.NFTA_HOOK_PRIORITY, uint32(c.hook.priority))
	b.close(start)
}

func (c *chain) flush(b *batch) {
	b.begin(unix.NFT_MSG_DELRULE, 0)
	b.text(unix.NFTA_RULE_CHAIN, c.name)
}

func (c *chain) writeRules(b *batch) {
	for _, r := range c.rules {
		b.begin(unix.NFT_MSG_NEWRULE, unix.NLM_F_CREATE|unix.NLM_F_APPEND)
		b.text(unix.NFTA_RULE_CHAIN, c.name)
		list := b.nest(unix.NFTA_RULE_EXPRESSIONS)
		for _, expression := range r.expressions {
			element := b.nest(unix.NFTA_LIST_ELEM)
			writeExpression(b, expression)
			b.close(element)
		}
		b.close(list)
		if r.comment != "" {
			b.attribute(unix.NFTA_RULE_USERDATA, commentUserData(r.comment))
		}
	}
}

func writeExpression(b *batch, expression expr.Any) {
	original, ok := expression.(originalField)
	if !ok {
		encoded, err := expr.Marshal(unix.NFPROTO_INET, expression)
		b.bytes = append(b.bytes, encoded...)
		b.err = cmp.Or(b.err, err)
		return
	}
	const directionOriginal = 0
	b.text(unix.NFTA_EXPR_NAME, "ct")
	data := b.nest(unix.NFTA_EXPR_DATA)
	b.number(unix.NFTA_CT_KEY, uint32(original.Key))
	b.number(unix.NFTA_CT_DREG, original.Register)
	b.attribute(unix.NFTA_CT_DIRECTION, []byte{directionOriginal})
	b.close(data)
}
