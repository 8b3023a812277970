package sock

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// Receive reads from a stream socket.
func (fd FD) Receive(into []byte, flags int) (int, unix.Errno) {
	return fd.transfer(unix.SYS_RECVFROM, into, flags)
}

// Send writes to a stream socket.
func (fd FD) Send(data []byte, flags int) (int, unix.Errno) {
	return fd.transfer(unix.SYS_SENDTO, data, flags|unix.MSG_NOSIGNAL)
}

func (fd FD) transfer(call uintptr, data []byte, flags int) (int, unix.Errno) {
	for {
		n, _, errno := unix.RawSyscall6(call, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(data))),
			uintptr(len(data)), uintptr(flags), 0, 0)
		if errno != unix.EINTR {
			return max(int(n), 0), errno
		}
	}
}

// Splice moves up to limit bytes between a socket and a pipe.
func Splice(from, to FD, limit int) (int, unix.Errno) {
	for {
		n, _, errno := unix.RawSyscall6(unix.SYS_SPLICE, uintptr(from), 0, uintptr(to), 0, uintptr(limit),
			unix.SPLICE_F_NONBLOCK)
		if errno != unix.EINTR {
			return max(int(n), 0), errno
		}
	}
}

// CloseWrite sends a FIN after the bytes that are queued.
func (fd FD) CloseWrite() unix.Errno {
	_, _, errno := unix.RawSyscall(unix.SYS_SHUTDOWN, uintptr(fd), unix.SHUT_WR, 0)
	return errno
}

// ResetOnClose chooses what closing the socket's last descriptor does, even when the process is killed: reset the
// connection, or deliver what is queued and then send a FIN.
func (fd FD) ResetOnClose(reset bool) error {
	var linger unix.Linger
	if reset {
		linger.Onoff = 1
	}
	_, _, errno := unix.RawSyscall6(unix.SYS_SETSOCKOPT, uintptr(fd), unix.SOL_SOCKET, unix.SO_LINGER,
		uintptr(unsafe.Pointer(&linger)), unsafe.Sizeof(linger), 0)
	return errorOf(errno)
}

// FlushAck sends the acknowledgement that TCP has put off, if there is one.
func (fd FD) FlushAck() { fd.Tune(Option{unix.SOL_TCP, unix.TCP_QUICKACK, 1}) }

// Silence puts the socket in repair mode, so that closing it sends neither a FIN nor a reset.
func (fd FD) Silence() { fd.Tune(Option{unix.SOL_TCP, unix.TCP_REPAIR, unix.TCP_REPAIR_ON}) }

// WasConnected reports whether the socket's handshake has succeeded, whatever came after.
func (fd FD) WasConnected() bool {
	info, err := unix.GetsockoptTCPInfo(int(fd), unix.SOL_TCP, unix.TCP_INFO)
	// The acknowledgement of the SYN counts as a byte.
	return err == nil && info.Bytes_acked > 0
}

// Unread returns the number of bytes that wait to be read.
func (fd FD) Unread() int { return fd.query(unix.SIOCINQ) }

// Unacknowledged returns the number of bytes written and not yet acknowledged.
func (fd FD) Unacknowledged() int { return fd.query(unix.SIOCOUTQ) }

// AtUrgentMark reports whether the next byte to read was sent as urgent.
func (fd FD) AtUrgentMark() bool { return fd.query(unix.SIOCATMARK) != 0 }

// query returns the result of an ioctl, or 0 if the ioctl fails.
func (fd FD) query(request uintptr) int {
	var answer int32
	_, _, _ = unix.RawSyscall(unix.SYS_IOCTL, uintptr(fd), request, uintptr(unsafe.Pointer(&answer)))
	return int(answer)
}
