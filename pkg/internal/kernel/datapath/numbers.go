package datapath

import (
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/nftables"
)

// numbers gives each member of a Service port the number by which the nftables table knows it.
// Numbers are handed out in rising order and wrap at 24 bits. So one is reused only after 16 million
// others, when no packet or flow still carries it.
type numbers struct {
	last uint32
	used map[uint32]bool
	// reserved holds the numbers of endpoints that are about to become members.
	reserved map[bpf.CMemberKey]uint32
	// A removed endpoint's number stays in the nftables table for one more sweep, because packets in flight may still
	// be tagged with it. retired holds the numbers removed since the last sweep, and expiring those of the interval
	// before.
	retired, expiring []uint32
}

func newNumbers() numbers {
	return numbers{used: map[uint32]bool{}, reserved: map[bpf.CMemberKey]uint32{}}
}

// next returns an unused number. There always is one, since the map members holds far fewer entries than MaxNumber.
func (n *numbers) next() uint32 {
	for {
		n.last = n.last%nftables.MaxNumber + 1
		if !n.used[n.last] {
			n.used[n.last] = true
			return n.last
		}
	}
}

func (n *numbers) retire(number uint32) { n.retired = append(n.retired, number) }

// retireReserved gives up the numbers of endpoints that could not be made members.
func (n *numbers) retireReserved() {
	for _, number := range n.reserved {
		n.retire(number)
	}
	n.reserved = map[bpf.CMemberKey]uint32{}
}

// expire frees the numbers that were retired before the last call, and returns them.
func (n *numbers) expire() []uint32 {
	expired := n.expiring
	n.retired, n.expiring = nil, n.retired
	for _, number := range expired {
		delete(n.used, number)
	}
	return expired
}
