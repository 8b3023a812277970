package format1

import "github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"

// These layouts were released, and so never change. Tuples and the keys of members are still the same today.

const (
	opFind     = 0
	opOffer    = 3
	opSettle   = 4
	opClose    = 5
	opSweep    = 8
	opDescribe = 10
)

const choreSettle = 1

// The legs of a flow: the client's, the one after the DNAT, and the one after masquerading.
const (
	OuterLeg = iota
	MiddleLeg
	WireLeg
)

// Flow is the start of a flow's record.
type Flow struct {
	Legs   [3]bpf.CTuple
	PortID uint64
	Sides  [2]struct {
		Seen, Bytes uint64
		_           [48]byte
	}
	Created          uint64
	_                uint64
	Slot, Generation uint32
	_                [10]byte
	Carrier          uint8
	_                [29]byte
}

type message struct {
	_                           [16]byte
	Operation, Slot, Generation uint32
	_                           uint32
	Tuple                       bpf.CTuple
	_                           [20]byte
	Sweep                       struct{ Next, End, Live, Chore, Thorough uint32 }
	_                           [21]byte
	Outcome, State              uint8
	_                           uint8
	Flow                        Flow
}

type settings struct {
	Epoch      uint32
	Before     [41]byte
	StandingBy bool
	After      [2]byte
}

type service struct {
	Before [25]byte
	Direct bool
	After  [174]byte
}

type member struct {
	Before     [26]byte
	KeepsFlows bool
	After      [5]byte
}
