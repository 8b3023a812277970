package nftables

import (
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
)

// clause is one match or statement of a rule. The clauses are shaped as the nft tool would compile them, so that it
// can print them.
type clause []expr.Any

// register is the first of the four-byte registers. A key of several fields fills those that follow it.
const register = unix.NFT_REG32_00

// originalField loads a field of conntrack's original tuple. The nftables library omits NFTA_CT_DIRECTION for most such
// keys, so writeExpression encodes this type by hand.
type originalField struct{ *expr.Ct }

func loadOriginal(key, into uint32) expr.Any {
	return originalField{&expr.Ct{Key: expr.CtKey(key), Register: into}}
}

func loadMeta(key expr.MetaKey, into uint32) expr.Any { return &expr.Meta{Key: key, Register: into} }

func equals(value ...byte) expr.Any {
	return &expr.Cmp{Register: register, Op: expr.CmpOpEq, Data: value}
}

func differs(value ...byte) expr.Any {
	return &expr.Cmp{Register: register, Op: expr.CmpOpNeq, Data: value}
}

func mask(bits ...byte) expr.Any {
	return &expr.Bitwise{
		SourceRegister: register, DestRegister: register,
		Len: uint32(len(bits)), Mask: bits, Xor: make([]byte, len(bits)),
	}
}

// in, notIn and through look up the key that has been loaded. through leaves the map's value in its place.
func in[K comparable](s *set[K, none]) clause {
	return clause{&expr.Lookup{SourceRegister: register, SetName: s.name}}
}

func notIn[K comparable](s *set[K, none]) clause {
	return clause{&expr.Lookup{SourceRegister: register, SetName: s.name, Invert: true}}
}

func through[K, V comparable](s *set[K, V]) clause {
	return clause{&expr.Lookup{SourceRegister: register, SetName: s.name, DestRegister: register, IsDestRegSet: true}}
}

func jump(chain string) clause { return clause{&expr.Verdict{Kind: expr.VerdictJump, Chain: chain}} }

func goTo(chain string) clause { return clause{&expr.Verdict{Kind: expr.VerdictGoto, Chain: chain}} }

func verdict(kind expr.VerdictKind) clause { return clause{&expr.Verdict{Kind: kind}} }

func priority() clause { return clause{loadMeta(expr.MetaKeyPRIORITY, register)} }

func priorityIs(value uint32) clause { return append(priority(), equals(hostOrder(value)...)) }

// priorityLike matches the priorities that have the same top byte as tag.
func priorityLike(tag uint32) clause {
	return append(priority(), mask(hostOrder(^uint32(MaxNumber))...), equals(hostOrder(tag&^MaxNumber)...))
}

func constant(value []byte) clause { return clause{&expr.Immediate{Register: register, Data: value}} }

func storePriority() clause {
	return clause{&expr.Meta{Key: expr.MetaKeyPRIORITY, Register: register, SourceRegister: true}}
}

// randomChoice loads the priority and a number below modulus.
func randomChoice(modulus uint32) clause {
	return append(priority(), &expr.Numgen{Register: register + 1, Type: unix.NFT_NG_RANDOM, Modulus: modulus})
}

func protocol() clause { return clause{loadMeta(expr.MetaKeyL4PROTO, register)} }

func protocolIs(p model.Protocol) clause { return append(protocol(), equals(byte(p))) }

func isTCPWithoutSYN() clause {
	const flagsOffset, syn = 13, 0x02
	flags := &expr.Payload{DestRegister: register, Base: expr.PayloadBaseTransportHeader, Offset: flagsOffset, Len: 1}
	return append(protocolIs(model.TCP), flags, mask(syn), equals(0))
}

func isReply() clause {
	return clause{&expr.Ct{Key: expr.CtKeyDIRECTION, Register: register}, equals(1)}
}

func isUntranslated() clause {
	const destinationNAT = 1 << 5 // IPS_DST_NAT
	status := &expr.Ct{Key: expr.CtKeySTATUS, Register: register}
	return clause{status, mask(hostOrder(destinationNAT)...), equals(hostOrder(0)...)}
}

func sourceType() expr.Any {
	return &expr.Fib{Register: register, FlagSADDR: true, ResultADDRTYPE: true}
}

func sourceTypeIs(kind uint32) clause { return clause{sourceType(), equals(hostOrder(kind)...)} }

func sourceTypeIsNot(kind uint32) clause { return clause{sourceType(), differs(hostOrder(kind)...)} }

// linkNameStarts matches the name of the input or output link. A prefix that ends in a zero byte is a whole name.
func linkNameStarts(key expr.MetaKey, prefix []byte) clause {
	return clause{loadMeta(key, register), equals(prefix...)}
}

func hasNoInputLink() clause {
	return clause{loadMeta(expr.MetaKeyIIF, register), equals(hostOrder(0)...)}
}

// portKey loads the protocol and the destination port.
func portKey(into uint32) clause {
	port := &expr.Payload{DestRegister: into + 1, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2}
	return clause{loadMeta(expr.MetaKeyL4PROTO, into), port}
}

// originalPortKey is portKey for the flow as it was before the DNAT.
func originalPortKey(into uint32) clause {
	return clause{loadMeta(expr.MetaKeyL4PROTO, into), loadOriginal(unix.NFT_CT_PROTO_DST, into+1)}
}

// matches must come before any other clause of the family.
func (h header) matches() clause {
	return clause{loadMeta(expr.MetaKeyNFPROTO, register), equals(h.nfproto)}
}

// eachProtocol returns a match for each protocol of the family's Services. The nft tool rejects a rule that translates
// a port, or reads one from conntrack, unless the rule names its protocol. Without these matches, the output of `nft
// list ruleset` could not be loaded again.
func (h header) eachProtocol() (matches []clause) {
	for _, p := range serviceProtocols() {
		matches = append(matches, slices.Concat(h.matches(), protocolIs(p)))
	}
	return matches
}

// afterAddress is the register that follows an address.
func (h header) afterAddress() uint32 { return register + h.size/4 }

func (h header) loadAddress(offset, into uint32) expr.Any {
	return &expr.Payload{DestRegister: into, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: h.size}
}

func (h header) destinationKey() clause { return clause{h.loadAddress(h.destination, register)} }

func (h header) frontendKey() clause {
	return slices.Concat(h.destinationKey(), portKey(h.afterAddress()))
}

func (h header) originalDestinationKey() clause {
	return clause{loadOriginal(h.originalDestination, register)}
}

func (h header) originalFrontendKey() clause {
	return slices.Concat(h.originalDestinationKey(), originalPortKey(h.afterAddress()))
}

func (h header) pairKey() clause {
	return clause{h.loadAddress(h.source, register), h.loadAddress(h.destination, h.afterAddress())}
}

func (h header) sourceIn(prefix netip.Prefix) clause {
	bits := net.CIDRMask(prefix.Bits(), int(h.size)*8)
	return clause{h.loadAddress(h.source, register), mask(bits...), equals(prefix.Masked().Addr().AsSlice()...)}
}

// storeSource overwrites the source address and leaves the checksums alone, so restoreSource must follow.
func (h header) storeSource() clause {
	return clause{&expr.Payload{
		OperationType: expr.PayloadWrite, SourceRegister: register,
		Base: expr.PayloadBaseNetworkHeader, Offset: h.source, Len: h.size,
	}}
}

func (h header) restoreSource() clause {
	return slices.Concat(clause{loadOriginal(h.originalSource, register)}, h.storeSource())
}

// dnat translates to the address and port that have been loaded.
func (h header) dnat() clause {
	return clause{&expr.NAT{
		Type: expr.NATTypeDestNAT, Family: uint32(h.nfproto), RegAddrMin: register, RegProtoMin: h.afterAddress(),
	}}
}
