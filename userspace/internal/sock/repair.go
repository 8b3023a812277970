package sock

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
)

// The queues of TCP_REPAIR_QUEUE.
const (
	receiveQueue = 1
	sendQueue    = 2
)

// The kernel accepts no TCP_MAXSEG outside these bounds.
const (
	smallestMSS = 88
	largestMSS  = 32767
)

// MaxSegment limits the segments that a socket sends, and that it asks for in a SYN.
func MaxSegment(size int) Option {
	return Option{unix.SOL_TCP, unix.TCP_MAXSEG, min(max(size, smallestMSS), largestMSS)}
}

// Establish uses TCP repair to make a new socket connected without sending a packet, as if it had taken part in a
// handshake between two other hosts. It takes the place of the host that announced self, and talks to peer.
func (fd FD) Establish(route *contract.Route, self, peer *contract.Announcement, mss int) error {
	err := fd.Set(
		Option{unix.SOL_TCP, unix.TCP_REPAIR, unix.TCP_REPAIR_ON},
		Option{unix.SOL_TCP, unix.TCP_REPAIR_QUEUE, sendQueue},
		Option{unix.SOL_TCP, unix.TCP_QUEUE_SEQ, int(self.ISN + 1)},
		Option{unix.SOL_TCP, unix.TCP_REPAIR_QUEUE, receiveQueue},
		Option{unix.SOL_TCP, unix.TCP_QUEUE_SEQ, int(peer.ISN + 1)},
		MaxSegment(mss),
	)
	if err != nil {
		return err
	}
	if err := fd.Bind(route.From); err != nil {
		return fmt.Errorf("bind: %w", err)
	}
	if err := fd.Connect(route.To); err != nil {
		return fmt.Errorf("connect: %w", err)
	}
	if err := fd.setAgreedOptions(self, peer); err != nil {
		return fmt.Errorf("set the options of the handshake: %w", err)
	}
	// This is struct tcp_repair_window. The window of a SYN is never scaled.
	window := [...]uint32{peer.ISN, uint32(peer.Window), uint32(peer.Window), uint32(self.Window), peer.ISN + 1}
	if err := fd.setWords(unix.TCP_REPAIR_WINDOW, window[:]); err != nil {
		return fmt.Errorf("set the windows of the handshake: %w", err)
	}
	return fd.Set(Option{unix.SOL_TCP, unix.TCP_REPAIR, unix.TCP_REPAIR_OFF_NO_WP})
}

// setAgreedOptions turns on the options that both peers announced.
func (fd FD) setAgreedOptions(self, peer *contract.Announcement) error {
	// connect has given the socket a window scale of its own. So the option is always set, to zero if the peers do not
	// scale.
	var scales uint32
	if self.Scales && peer.Scales {
		scales = uint32(peer.Scale) | uint32(self.Scale)<<16
	}
	options := append(make([]uint32, 0, 6), unix.TCPOPT_WINDOW, scales)
	if self.SACK && peer.SACK {
		options = append(options, unix.TCPOPT_SACK_PERMITTED, 0)
	}
	if self.Timestamps && peer.Timestamps {
		options = append(options, unix.TCPOPT_TIMESTAMP, 0)
	}
	return fd.setWords(unix.TCP_REPAIR_OPTIONS, options)
}

func (fd FD) setWords(name int, words []uint32) error {
	_, _, errno := unix.RawSyscall6(unix.SYS_SETSOCKOPT, uintptr(fd), unix.SOL_TCP, uintptr(name),
		uintptr(unsafe.Pointer(&words[0])), uintptr(len(words))*unsafe.Sizeof(words[0]), 0)
	return errorOf(errno)
}
