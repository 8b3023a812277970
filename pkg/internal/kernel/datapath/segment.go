package datapath

import (
	"encoding/binary"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

const (
	flagReset = 0x04
	flagAck   = 0x10
)

// segment is a TCP segment without data, which the daemon builds by hand and sends in the name of the other peer.
type segment struct {
	to       bpf.CSide
	seq, ack uint32
	flags    uint8
	window   uint16
	// timestamps holds a value and an echo, or is empty.
	timestamps []uint32
}

// windowUpdate repeats the relay's last ACK to a peer, with an open window. eBPF had shown that peer a closed window,
// so that the relay could drain for a hand-off.
func windowUpdate(flow *bpf.CFlow, side bpf.CSide) segment {
	socket, peer, other := &flow.Sides[side].Relay, &flow.Sides[side].Peer, &flow.Sides[endpointSide-side].Peer
	s := segment{to: side, seq: socket.End, ack: socket.Acked, flags: flagAck}
	// The hand-off may come at any moment, so the window is no wider than the other peer's.
	s.window = min(socket.Window, max(other.Window, 1))
	// After the hand-off, what the peer sends must fit the other peer's window.
	if bpf.CCarrier(flow.Carrier) != bpf.CCarrierCARRIER_RELAY {
		s.window = other.Window
	}
	if has(peer, bpf.CStreamFlagSTREAM_TIMESTAMPS) && has(other, bpf.CStreamFlagSTREAM_TIMESTAMPS) {
		s.timestamps = []uint32{other.Timestamp, peer.Timestamp}
	}
	return s
}

// keepalive returns a TCP keepalive for the endpoint. Its sequence number is one below the endpoint's receive window,
// so a live endpoint must answer with an ACK.
func keepalive(flow *bpf.CFlow) segment {
	peer := &flow.Sides[endpointSide].Peer
	return segment{
		to: endpointSide, seq: peer.Acked - 1, ack: peer.End, flags: flagAck, window: flow.Sides[clientSide].Peer.Window,
	}
}

func reset(flow *bpf.CFlow, side bpf.CSide) segment {
	return segment{to: side, seq: flow.Sides[side].Peer.Acked, flags: flagReset}
}

// header leaves the ports and the checksum blank.
func (s segment) header() []byte {
	const lengthAt = 12
	be := binary.BigEndian
	tcp := be.AppendUint32(be.AppendUint32(make([]byte, 4, 32), s.seq), s.ack)
	tcp = be.AppendUint32(be.AppendUint16(append(tcp, 0, s.flags), s.window), 0)
	if len(s.timestamps) > 0 {
		tcp = be.AppendUint32(be.AppendUint32(append(tcp, 1, 1, 8, 10), s.timestamps[0]), s.timestamps[1])
	}
	tcp[lengthAt] = byte(len(tcp) / 4 << 4)
	return tcp
}
