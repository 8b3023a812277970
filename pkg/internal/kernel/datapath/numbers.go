package datapath

import (
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/nftables"
)

// numbers gives each member of a Service port the number by which the nftables table knows it.
// They are handed out in a circle, so one comes back only after 16 million others, when no
// packet or flow still carries it.
type numbers struct {
	last uint32
	used map[uint32]bool
	// reserved holds the numbers of endpoints that are about to become members.
	reserved map[bpf.CMemberKey]uint32
	// A number that has lost its member stays in the table for a sweep, for the packets that are
	// on their way. retired holds those of the present sweep, and expiring those of the last.
	retired, expiring []uint32
}

func newNumbers() numbers {
	return numbers{used: map[uint32]bool{}, reserved: map[bpf.CMemberKey]uint32{}}
}

// keep notes a number that an earlier daemon handed out.
func (n *numbers) keep(number uint32) {
	n.used[number] = true
	n.last = max(n.last, number)
}

// next always finds one, since the map of members is far smaller than the circle.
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
