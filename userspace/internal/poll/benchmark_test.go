package poll

import (
	"io"
	"net"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/userspace/internal/sock"
)

// BenchmarkCopying shows what the event loop gains over the library's way, which is two goroutines
// for each connection. The time includes the two peers, which are the same in both.
func BenchmarkCopying(b *testing.B) {
	b.Run("loop", func(b *testing.B) {
		l, err := New()
		must(b, err)
		defer l.Close()
		buffer := make([]byte, 64<<10)
		measureCopying(b, l.Start, func(front, back *net.TCPConn) {
			ends := [2]sock.FD{takeDescriptor(b, front), takeDescriptor(b, back)}
			for i, source := range ends {
				must(b, l.Watch(source, unix.EPOLLIN|unix.EPOLLET, HandlerFunc(func(uint32) {
					size, _ := source.Receive(buffer, 0)
					_, _ = ends[1-i].Send(buffer[:size], 0)
				})))
			}
		})
	})
	b.Run("goroutines", func(b *testing.B) {
		measureCopying(b, func() {}, func(front, back *net.TCPConn) {
			go copyPlainly(back, front)
			go copyPlainly(front, back)
		})
	})
}

// copyPlainly keeps io.Copy from splicing, which is slower for small messages and holds a pipe.
func copyPlainly(to io.Writer, from io.Reader) {
	_, _ = io.Copy(struct{ io.Writer }{to}, struct{ io.Reader }{from})
}

// takeDescriptor takes the socket off Go's poller.
func takeDescriptor(b *testing.B, conn *net.TCPConn) (fd sock.FD) {
	raw, err := conn.SyscallConn()
	must(b, err)
	must(b, raw.Control(func(original uintptr) {
		copied, err := unix.Dup(int(original))
		must(b, err)
		fd = sock.FD(copied)
	}))
	b.Cleanup(fd.Close)
	must(b, conn.Close())
	return fd
}

func connectedPair(b *testing.B, listener *net.TCPListener) (near, far *net.TCPConn) {
	address, _ := listener.Addr().(*net.TCPAddr)
	near, err := net.DialTCP("tcp", nil, address)
	must(b, err)
	far, err = listener.AcceptTCP()
	must(b, err)
	b.Cleanup(func() { _, _ = near.Close(), far.Close() })
	return near, far
}

func memoryInUse() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc + stats.StackInuse)
}

func measureCopying(b *testing.B, start func(), join func(front, back *net.TCPConn)) {
	const connections = 32
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(b, err)
	defer listener.Close()
	var clients, servers, relayed []*net.TCPConn
	for range connections {
		client, front := connectedPair(b, listener)
		back, server := connectedPair(b, listener)
		clients, servers, relayed = append(clients, client), append(servers, server), append(relayed, front, back)
	}
	before := memoryInUse()
	for pair := range slices.Chunk(relayed, 2) {
		join(pair[0], pair[1])
	}
	start()
	time.Sleep(10 * time.Millisecond) // for the goroutines to make their buffers
	memory := (memoryInUse() - before) / connections
	for _, server := range servers {
		go copyPlainly(server, server)
	}
	b.ResetTimer()
	var asking sync.WaitGroup
	for _, client := range clients {
		asking.Go(func() {
			message := make([]byte, 64)
			for range b.N/connections + 1 {
				_, _ = client.Write(message) // the read reports a failure
				if _, err := io.ReadFull(client, message); err != nil {
					b.Error(err)
					return
				}
			}
		})
	}
	asking.Wait()
	b.ReportMetric(memory, "B/connection")
}
