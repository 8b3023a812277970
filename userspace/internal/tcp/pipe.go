package tcp

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/userspace/internal/sock"
)

const (
	// mostPipes is a loop's budget. When slow readers hold them all, streams are copied.
	mostPipes = 16
	pipeSize  = 512 << 10
)

// pipe carries bytes between two sockets without copying them.
type pipe struct {
	in, out sock.FD
	bytes   int
}

func (p *pipe) fill(from sock.FD) unix.Errno {
	n, errno := sock.Splice(from, p.in, pipeSize)
	p.bytes += n
	return errno
}

func (p *pipe) empty(to sock.FD) unix.Errno {
	n, errno := sock.Splice(p.out, to, p.bytes)
	p.bytes -= n
	return errno
}

// read moves the pipe's bytes to memory.
func (p *pipe) read() ([]byte, error) {
	data := make([]byte, p.bytes)
	for p.bytes > 0 {
		n, err := unix.Read(int(p.out), data[len(data)-p.bytes:])
		if err != nil {
			return nil, fmt.Errorf("read a pipe: %w", err)
		}
		p.bytes -= n
	}
	return data, nil
}

// pipePool lends pipes for as long as they hold bytes.
type pipePool struct {
	limit, open int
	free        []*pipe
}

// get returns nil when no pipe can be had.
func (pool *pipePool) get() *pipe {
	if last := len(pool.free) - 1; last >= 0 {
		p := pool.free[last]
		pool.free = pool.free[:last]
		return p
	}
	var ends [2]int
	if pool.open == pool.limit || unix.Pipe2(ends[:], unix.O_NONBLOCK|unix.O_CLOEXEC) != nil {
		return nil
	}
	// A pipe of the default size works too, with more system calls.
	_, _ = unix.FcntlInt(uintptr(ends[0]), unix.F_SETPIPE_SZ, pipeSize)
	pool.open++
	return &pipe{out: sock.FD(ends[0]), in: sock.FD(ends[1])}
}

// put takes a pipe back. One that has bytes in it must not serve another stream.
func (pool *pipePool) put(p *pipe) {
	if p.bytes == 0 {
		pool.free = append(pool.free, p)
	} else {
		pool.discard(p)
	}
}

// trim closes the pipes that are not in use.
func (pool *pipePool) trim() {
	for _, p := range pool.free {
		pool.discard(p)
	}
	pool.free = pool.free[:0]
}

func (pool *pipePool) discard(p *pipe) {
	p.in.Close()
	p.out.Close()
	pool.open--
}
