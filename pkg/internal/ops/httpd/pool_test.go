package httpd

import (
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/netlab"
)

func TestMain(m *testing.M) { netlab.Main(m) }

var address = netip.MustParseAddrPort("127.0.0.1:10256")

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// openPool serves its name at address.
func openPool(t *testing.T, name string, inherited Listeners, onFault func(Fault)) *Pool {
	pool := NewPool(slog.New(slog.DiscardHandler), onFault)
	pool.Set(map[netip.AddrPort]Site{address: {Name: name,
		Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			_, _ = io.WriteString(w, name)
		})}})
	pool.Open(inherited)
	t.Cleanup(pool.Close)
	return pool
}

func dial(t *testing.T) net.Conn {
	conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", address.String())
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	must(t, conn.SetDeadline(time.Now().Add(30*time.Second)))
	return conn
}

func expectAnswer(t *testing.T, conn net.Conn, headers, want string) {
	t.Helper()
	_, err := io.WriteString(conn, "GET / HTTP/1.0\r\n"+headers+"\r\n")
	must(t, err)
	if answer, err := io.ReadAll(conn); !strings.Contains(string(answer), want) {
		t.Errorf("the answer is %q and %v, want %q", answer, err, want)
	}
}

func TestSilentClientsCannotFailAProbe(t *testing.T) {
	pool := openPool(t, "health", nil, nil)
	for range 2 * maxConns {
		dial(t)
	}
	expectAnswer(t, dial(t), "", "health")
	pool.conns.mu.Lock()
	defer pool.conns.mu.Unlock()
	if held := pool.conns.order.Len(); held > maxConns {
		t.Errorf("the pool holds %d connections", held)
	}
}

func TestHugeHeadersAreRefused(t *testing.T) {
	openPool(t, "health", nil, nil)
	expectAnswer(t, dial(t), "Padding: "+strings.Repeat("x", 2*maxHeaderBytes)+"\r\n", "431")
}

func TestATakenAddressIsReportedOnceAndTriedAgain(t *testing.T) {
	squatter, reports := openPool(t, "squatter", nil, nil), make(chan Fault, 10)
	pool := openPool(t, "health", nil, func(fault Fault) { reports <- fault })
	pool.Open(nil)
	if len(reports) != 1 || !errors.Is(<-reports, syscall.EADDRINUSE) {
		t.Fatalf("the faults are %v, and not reported once", pool.Faults())
	}
	squatter.Close()
	for deadline := time.Now().Add(30 * time.Second); len(pool.Faults()) > 0 && time.Now().Before(deadline); {
		time.Sleep(50 * time.Millisecond)
	}
	expectAnswer(t, dial(t), "", "health")
}

func TestAConnectionBetweenTwoDaemonsIsAnswered(t *testing.T) {
	old := openPool(t, "old", nil, nil)
	listeners, err := old.Export()
	must(t, err)
	old.Close()
	waiting := dial(t)
	openPool(t, "new", listeners, nil)
	expectAnswer(t, waiting, "", "new")
}

func TestDrainWaitsForAcceptedRequests(t *testing.T) {
	pool := openPool(t, "old", nil, nil)
	slow := dial(t)
	// Connections are accepted in order, so the slow one has been once this is answered.
	expectAnswer(t, dial(t), "", "old")
	pool.Close()
	if pool.Drain(50 * time.Millisecond) {
		t.Error("the pool drained before its last request")
	}
	expectAnswer(t, slow, "", "old")
	if !pool.Drain(30 * time.Second) {
		t.Error("the pool does not drain after its last request")
	}
}

// Copies of a socket share its mode, and Close would wait for an accept that blocks.
func TestExportNeverMakesAListenerBlock(t *testing.T) {
	pool := openPool(t, "old", nil, nil)
	raw, err := pool.servers[address].listener.SyscallConn()
	must(t, err)
	var done, blocked atomic.Bool
	var watcher sync.WaitGroup
	watcher.Go(func() {
		_ = raw.Control(func(fd uintptr) {
			for !done.Load() && !blocked.Load() {
				flags, _ := unix.FcntlInt(fd, unix.F_GETFL, 0)
				blocked.Store(flags&unix.O_NONBLOCK == 0)
			}
		})
	})
	for range 2000 {
		listeners, err := pool.Export()
		if err != nil {
			t.Error(err)
			break
		}
		listeners.Close()
	}
	done.Store(true)
	watcher.Wait()
	if blocked.Load() {
		t.Error("the listener was in blocking mode")
	}
}
