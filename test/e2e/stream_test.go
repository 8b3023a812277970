package e2e

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/internal/netlab/echo"
	"github.com/sluice-proxy/sluice/test/lab"
)

// eachCarrier runs a test with connections that stay in Go, that are handed off, and that go direct.
func eachCarrier(t *testing.T, test func(t *testing.T, flag string)) {
	t.Helper()
	t.Parallel()
	for name, flag := range map[string]string{"go": "--handoff=false", "handoff": "--handoff-after=1ms",
		"direct": "--default-lane=direct"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, flag)
		})
	}
}

// connectTo puts handle behind a Service, and returns a connection to it.
func connectTo(t *testing.T, flag string, handle func(*net.TCPConn)) (*net.TCPConn, *lab.Sluice) {
	l := lab.New(t, lab.Options{})
	client := l.Node1.AddPod(t, "client")
	service := l.Service("stream", l.Node2.AddPod(t, "server").Handle(t, 8080, handle))
	l.Apply(t, service)
	daemon := l.Node1.StartSluice(t, flag)
	conn, err := client.DialContext(t.Context(), "tcp", service.ClusterIP(lab.IPv4).String())
	lab.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	lab.Must(t, conn.SetDeadline(time.Now().Add(2*lab.Patience)))
	return conn.(*net.TCPConn), daemon
}

func TestHalfClose(t *testing.T) {
	const size = 10 << 20
	eachCarrier(t, func(t *testing.T, flag string) {
		conn, _ := connectTo(t, flag, func(conn *net.TCPConn) {
			if request, _ := io.ReadAll(conn); string(request) == "go on" {
				time.Sleep(50 * time.Millisecond)
				_, _ = io.CopyN(conn, echo.Pattern(7), size)
			}
		})
		_, err := io.WriteString(conn, "go on")
		lab.Must(t, errors.Join(err, conn.CloseWrite(), echo.Verify(conn, 7, size)))
		if rest, err := io.ReadAll(conn); len(rest) > 0 || err != nil {
			t.Errorf("after the answer came %d bytes and %v, want a clean end", len(rest), err)
		}
	})
}

func TestAResetArrivesAsAReset(t *testing.T) {
	eachCarrier(t, func(t *testing.T, flag string) {
		conn, _ := connectTo(t, flag, func(conn *net.TCPConn) {
			_, _ = io.WriteString(conn, "banner")
			_, _ = conn.Read(make([]byte, 1))
			_ = conn.SetLinger(0)
		})
		_, err := io.ReadFull(conn, make([]byte, len("banner")))
		lab.Must(t, err)
		time.Sleep(50 * time.Millisecond)
		_, err = conn.Write([]byte{1})
		lab.Must(t, err)
		if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("read gave %v, want a reset", err)
		}
	})
}

func TestAStoppedReaderHoldsTheWriterBack(t *testing.T) {
	eachCarrier(t, func(t *testing.T, flag string) {
		resume, verdict := make(chan int64), make(chan error, 1)
		conn, _ := connectTo(t, flag, func(conn *net.TCPConn) {
			err := echo.Verify(conn, 3, <-resume)
			if rest, end := io.ReadAll(conn); err == nil && (len(rest) > 0 || end != nil) {
				err = fmt.Errorf("then came %d bytes and %w", len(rest), end)
			}
			verdict <- err
		})
		lab.Must(t, conn.SetWriteDeadline(time.Now().Add(2*time.Second)))
		written, err := io.CopyN(conn, echo.Pattern(3), 1<<30)
		if !errors.Is(err, os.ErrDeadlineExceeded) || written > 128<<20 {
			t.Errorf("the writer got rid of %d bytes, and then had %v", written, err)
		}
		lab.Must(t, conn.Close())
		resume <- written
		lab.Must(t, <-verdict)
	})
}

func TestAnIdleConnectionInGoHoldsTwoDescriptors(t *testing.T) {
	t.Parallel()
	const connections = 1000
	l := lab.New(t, lab.Options{})
	client := l.Node1.AddPod(t, "client")
	web := l.Service("web", l.Node1.AddPod(t, "web").Serve(t, 8080))
	l.Apply(t, web)
	daemon := l.Node1.StartSluice(t, "--handoff=false")
	before := daemon.Descriptors(t)
	for range connections {
		client.Open(t, lab.TCP, web.ClusterIP(lab.IPv4))
	}
	if more := daemon.Descriptors(t) - before; more < 2*connections-10 || more > 2*connections+10 {
		t.Errorf("%d connections took %d descriptors", connections, more)
	}
	expectMetric(t, l.Node1, 0, "sluice_relay_buffered_bytes")
}

func TestEverydayToolsWork(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{})
	client, server := l.Node1.AddPod(t, "client"), l.Node2.AddPod(t, "server")
	listener, err := server.ListenTCP(server.At(lab.IPv6, 8080))
	lab.Must(t, err)
	defer listener.Close()
	go func() {
		_ = http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.WriteString(w, r.RemoteAddr)
		}))
	}()
	server.Spawn(t, "iperf3", "--server", "--forceflush").AwaitLog(t, "listening")
	web, iperf := l.Service("web", server.Endpoint(8080)), l.Service("iperf", server.Endpoint(5201))
	l.Apply(t, web, iperf)
	daemon := l.Node1.StartSluice(t, "--v=4")

	if page := client.Exec(t, "curl", "-sS", "http://"+web.ClusterIP(lab.IPv6).String()); !strings.Contains(page,
		client.IPv6.String()) {
		t.Errorf("curl got %q, want the client's address", page)
	}
	daemon.AwaitLog(t, "connection left the relay", "default/web", client.IPv6.String(), server.IPv6.String(), "bytesIn")
	client.Exec(t, "iperf3", "--client", iperf.ClusterIP(lab.IPv4).Addr().String(), "--port=80", "--bytes=50M")
}

func TestPathMTUDiscovery(t *testing.T) {
	eachCarrier(t, func(t *testing.T, flag string) {
		l := lab.New(t, lab.Options{NoOffloads: true})
		client, server := l.Node1.AddPod(t, "client"), l.Node2.AddPod(t, "server")
		web := l.Service("web", server.Serve(t, 8080)).WithNodePort()
		l.Apply(t, web)
		// Both peers believe in 1500, and only routers know better.
		for _, family := range lab.Families {
			route := strings.Fields(l.Router.Exec(t, "ip", "route", "get", l.Outside.IP(family).String()))
			l.Router.Exec(t, "ip", "route", "add", l.Outside.IP(family).String(), "dev",
				route[slices.Index(route, "dev")+1], "mtu", "lock", "1300")
			l.Node2.Exec(t, "ip", "route", "replace", server.IP(family).String(), "dev", server.NodeLink, "mtu", "lock",
				"1350")
		}
		l.Node1.StartSluice(t, flag)
		for _, family := range lab.Families {
			for _, from := range []*lab.Host{client.Host, l.Outside, l.Node1.Host} {
				conn, reply := from.Open(t, lab.TCP, web.NodePort(l.Node1.IP(family)))
				lab.Must(t, keepTalking(conn, reply))
				if err := conn.Stream(1, 200_000); err != nil {
					t.Errorf("%s from %s: %v", family, from.Name(), err)
				}
			}
		}
	})
}
