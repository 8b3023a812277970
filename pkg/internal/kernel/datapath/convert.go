package datapath

import (
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

// The indexes of a flow's arrays.
const (
	clientSide    = bpf.CSideCLIENT
	endpointSide  = bpf.CSideENDPOINT
	originalLeg   = bpf.CLegORIGINAL
	translatedLeg = bpf.CLegTRANSLATED
)

// toAddress turns an invalid address into zeros.
func toAddress(addr netip.Addr) bpf.CAddress { return bpf.CAddress{Bytes: addr.As16()} }

func fromAddress(address bpf.CAddress) netip.Addr { return netip.AddrFrom16(address.Bytes).Unmap() }

func toEndpoint(addr netip.AddrPort) bpf.CEndpoint {
	return bpf.CEndpoint{Address: toAddress(addr.Addr()), Port: addr.Port()}
}

func fromEndpoint(endpoint bpf.CEndpoint) netip.AddrPort {
	return netip.AddrPortFrom(fromAddress(endpoint.Address), endpoint.Port)
}

func toTuple(protocol model.Protocol, from, to netip.AddrPort) bpf.CTuple {
	return bpf.CTuple{
		Src: toAddress(from.Addr()), Sport: from.Port(),
		Dst: toAddress(to.Addr()), Dport: to.Port(),
		Protocol: uint8(protocol),
	}
}

func tupleEnds(t *bpf.CTuple) (from, to netip.AddrPort) {
	return netip.AddrPortFrom(fromAddress(t.Src), t.Sport), netip.AddrPortFrom(fromAddress(t.Dst), t.Dport)
}

// legEnds returns the two ends of a leg, which is the flow's tuple before or after translation. They are invalid if the
// flow does not have that leg.
func legEnds(flow *bpf.CFlow, leg bpf.CLeg) (from, to netip.AddrPort) {
	if flow.Legs[leg].Dport == 0 {
		return from, to
	}
	return tupleEnds(&flow.Legs[leg])
}

func toRange(kind bpf.CRangeKind, port model.PortID, prefix netip.Prefix) bpf.CRangeKey {
	const ownerBits, mappedBits = 96, 96
	key := bpf.CRangeKey{
		Bits: ownerBits + uint32(prefix.Bits()), Kind: uint16(kind),
		PortId: uint64(port), Address: toAddress(prefix.Masked().Addr()),
	}
	if prefix.Addr().Is4() {
		key.Bits += mappedBits
	} else {
		key.Ipv6 = 1
	}
	return key
}

func familyIndex(family model.Family) int {
	if family == model.IPv6 {
		return 1
	}
	return 0
}

// kernelTime reads the clock that eBPF uses.
func kernelTime() uint64 {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC_COARSE, &now) // cannot fail for this clock
	return uint64(now.Nano())
}

// kernelMilliseconds is eBPF's short form of that clock, which wraps.
func kernelMilliseconds() uint32 { return uint32(kernelTime() / uint64(time.Millisecond)) }

// toKernelTime gives zero for a time before the machine started, such as the zero time.
func toKernelTime(t time.Time) uint64 {
	return uint64(max(time.Duration(kernelTime())+time.Until(t), 0))
}

func fromKernelTime(t uint64) time.Time { return time.Now().Add(time.Duration(t - kernelTime())) }

func elapsed(since, now uint64) time.Duration { return max(time.Duration(now-since), 0) }

// flagIf returns flag or nothing.
func flagIf[Flag ~uint32](condition bool, flag Flag) Flag {
	if condition {
		return flag
	}
	return 0
}
