package balancing

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pires/go-proxyproto"
	"golang.org/x/sync/errgroup"

	"github.com/sluice-proxy/sluice/test/lab"
)

const nginxConfig = `daemon off; master_process off; pid %[1]s/nginx.pid; error_log stderr;
events {}
http {
	access_log off;
	client_body_temp_path %[1]s; proxy_temp_path %[1]s; fastcgi_temp_path %[1]s; uwsgi_temp_path %[1]s; scgi_temp_path %[1]s;
	server {
		listen 8000 proxy_protocol;
		listen [::]:8000 proxy_protocol;
		return 200 "$proxy_protocol_addr $proxy_protocol_port $proxy_protocol_server_addr $proxy_protocol_server_port";
	}
}`

func TestNginxLearnsTheTrueClient(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{NoOffloads: true})
	pod := s.Node2.AddPod(t, "nginx")
	pod.Spawn(t, "nginx", "-e", "stderr", "-c", s.WriteFile(t, "nginx.conf", fmt.Sprintf(nginxConfig, t.TempDir())))
	lab.Eventually(t, "nginx", func() error {
		conn, err := s.client.Dial(lab.TCP, pod.At(lab.IPv6, 8000), lab.Brief)
		if err == nil {
			err = conn.Close()
		}
		return err
	})
	var ways []way
	for _, version := range []string{"v1", "v2"} {
		// The first endpoint refuses, so some headers follow a retry.
		service := s.Service(version, pod.Endpoint(8000), pod.Endpoint(deadPort)).WithNodePort().WithLane("direct")
		service.Annotations[proxy] = version
		s.Apply(t, service)
		ways = append(ways, s.ways(service)...)
	}
	s.Node1.StartSluice(t)
	for range 3 {
		for _, w := range ways {
			conn, err := w.from.Dial(lab.TCP, w.to, lab.Patience)
			if err != nil {
				t.Fatalf("%s: %v", w, err)
			}
			lab.Must(t, conn.SetDeadline(time.Now().Add(lab.Patience)))
			_, err = io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n")
			lab.Must(t, err)
			response, err := io.ReadAll(conn)
			want := fmt.Sprint(conn.Source().Addr(), " ", conn.Source().Port(), " ", w.to.Addr(), " ", w.to.Port())
			if !strings.HasSuffix(string(response), "\r\n\r\n"+want) {
				t.Errorf("%s got %q (%v), want the body %q", w, response, err, want)
			}
			lab.Must(t, conn.Close())
		}
	}
}

// serveBehindHeader starts an echo server that speaks first, and names the header's client as its source.
// It counts the connections that it accepts.
func serveBehindHeader(t *testing.T, host *lab.Host, accepted *atomic.Int64) lab.Endpoint {
	return host.Handle(t, 8000, func(conn *net.TCPConn) {
		accepted.Add(1)
		reader := bufio.NewReader(conn)
		header, err := proxyproto.Read(reader)
		if err != nil {
			return
		}
		if _, err := fmt.Fprintln(conn, host.Name(), header.SourceAddr, header.DestinationAddr); err == nil {
			_, _ = io.Copy(conn, reader)
		}
	})
}

func TestAConnectionWithAHeaderIsHandedOff(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{NoOffloads: true})
	var accepted atomic.Int64
	web := s.Service("web", serveBehindHeader(t, s.servers[1].Host, &accepted)).WithNodePort()
	web.Annotations[proxy] = "v2"
	s.Apply(t, web)
	daemon := s.Node1.StartSluice(t)
	var conns []*lab.Conn
	var remote []way
	for _, w := range s.ways(web) {
		conn, err := w.from.Dial(lab.TCP, w.to, lab.Patience)
		lab.Must(t, err)
		defer conn.Close()
		if reply, err := conn.Greeting(); err != nil || reply.Source != conn.Source() || reply.Local != w.to {
			t.Fatalf("%s from %s was greeted with %+v: %v", w, conn.Source(), reply, err)
		}
		if !w.to.Addr().IsLoopback() {
			s.Node1.AwaitCarrier(t, conn.Source(), "handoff", nil)
			conns, remote = append(conns, conn), append(remote, w)
		}
	}

	daemon.Kill()
	for i, conn := range conns {
		for range 16 {
			if err := conn.Echo([]byte(strings.Repeat("0123456789", 3000))); err != nil {
				t.Fatalf("%s, with the daemon dead: %v", remote[i], err)
			}
		}
	}
	before := accepted.Load()
	probeAll(t, s.ways(web), lab.Refused)()
	if more := accepted.Load() - before; more > 0 {
		t.Errorf("with the daemon dead, the endpoint accepted %d connections, which can have had no header", more)
	}
	failures := s.Node1.CLI(t, "flows", "--failed").Stdout
	if !strings.Contains(failures, "needs-relay") {
		t.Errorf("flows --failed says:\n%s", failures)
	}
}

func TestAClientThatWritesAndResetsCannotSupplyTheHeader(t *testing.T) {
	t.Parallel()
	const forged = "PROXY TCP4 192.0.2.1 192.0.2.2 1 2\r\n"
	s, received := newSite(t, lab.Options{}), make(chan string, 1)
	web := s.Service("web", s.servers[1].Host.Handle(t, 8000, func(conn *net.TCPConn) {
		text, _ := io.ReadAll(conn) // it ends with the reset
		received <- string(text)
	}))
	web.Annotations[proxy] = "v1"
	s.Apply(t, web)
	// Without the client's bare ACK, its bytes and its reset are the first that the relay hears after the SYN.
	s.client.Nft(t, `table inet mute { chain output { type filter hook output priority 0; tcp flags == ack drop; }; }`)
	daemon := s.Node1.StartSluice(t)
	conn, err := s.client.DialContext(t.Context(), "tcp", web.ClusterIP(lab.IPv4).String())
	lab.Must(t, err)
	daemon.Freeze(t)
	_, err = io.WriteString(conn, forged)
	lab.Must(t, errors.Join(err, conn.(*net.TCPConn).SetLinger(0), conn.Close()))
	daemon.Thaw()
	select {
	case text := <-received:
		if !strings.HasPrefix(text, "PROXY TCP4 "+s.client.IPv4.String()+" ") || !strings.HasSuffix(text, forged) {
			t.Errorf("the endpoint got %q", text)
		}
	case <-time.After(lab.Patience):
		t.Error("the endpoint got nothing")
	}
}

func TestAConnectionOnTheTupleOfOneThatVanishedGetsItsHeader(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	var accepted atomic.Int64
	server := s.servers[1].Host
	web := s.Service("web", serveBehindHeader(t, server, &accepted))
	web.Annotations[proxy] = "v2"
	s.Apply(t, web)
	s.Node1.StartSluice(t)
	from, to := s.client.At(lab.IPv4, 20000), web.ClusterIP(lab.IPv4)
	for range 2 {
		conn, err := s.client.DialFrom(lab.TCP, from, to, lab.Patience)
		lab.Must(t, err)
		if reply, err := conn.Greeting(); err != nil || reply.Source != from {
			t.Fatalf("the greeting was %+v: %v", reply, err)
		}
		s.Node1.AwaitCarrier(t, from, "handoff", nil)
		// Both ends lose the connection, and the node sees neither reset.
		for _, host := range []*lab.Host{s.client.Host, server} {
			host.Nft(t, `table inet mute { chain output { type filter hook output priority 0; tcp flags rst drop; }; }`)
			host.Exec(t, "ss", "--kill", "--tcp", "state", "established")
			host.Nft(t, "delete table inet mute")
		}
		_ = conn.Close()
	}
}

func TestRefusalsPassTheLoweredSYN(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{NoOffloads: true})
	closed, rejecting := s.Service("closed", s.servers[1].Host.Endpoint(deadPort)), s.Service("rejecting", s.servers[3])
	s.servers[3].Host.Nft(t, "table inet guard { chain in { type filter hook input priority 0; tcp dport 8083 reject; }; }")
	empty := s.Service("empty")
	for _, service := range []*lab.Service{closed, rejecting, empty} {
		service.WithNodePort().Annotations[proxy] = "v1"
		s.Apply(t, service)
	}
	s.Node1.StartSluice(t)
	for _, service := range []*lab.Service{closed, rejecting, empty} {
		probeAll(t, s.ways(service), lab.Refused)()
	}
}

func TestNoHeaderVouchesForAClientThatHeardNothing(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	var accepted atomic.Int64
	web := s.Service("web", serveBehindHeader(t, s.servers[1].Host, &accepted))
	web.Annotations[proxy] = "v1"
	s.Apply(t, web)
	s.Node1.StartSluice(t)
	// A client that never gets the SYN-ACK is all that a forged address is.
	s.client.Nft(t, "table inet deaf { chain in { type filter hook input priority 0; tcp sport 80 drop; }; }")
	var waiting errgroup.Group
	waiting.Go(func() error {
		_, err := s.client.Probe(lab.TCP, web.ClusterIP(lab.IPv4), lab.Patience)
		return err
	})
	s.Node1.AwaitMetric(t, 1, "sluice_relay_active_flows", "protocol=TCP")
	time.Sleep(lab.Brief)
	if count := accepted.Load(); count > 0 {
		t.Errorf("the endpoint accepted %d connections of a client that has not answered", count)
	}
	s.client.Exec(t, "nft", "delete", "table", "inet", "deaf")
	lab.Must(t, waiting.Wait())
}

func TestHeadersSurviveABadLink(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	cable := &lab.Cable{Loss: 0.03, Duplication: 0.05, Reordering: 0.05, Seed: 7}
	var accepted atomic.Int64
	web := s.Service("web",
		serveBehindHeader(t, s.Node1.AddPodWith(t, "far", lab.PodOptions{Cable: cable}).Host, &accepted))
	web.Annotations[proxy] = "v1"
	s.Apply(t, web)
	s.Node1.StartSluice(t)
	var clients errgroup.Group
	for i := range 100 {
		clients.Go(func() error { return echoBehindHeader(s.client.Host, web.ClusterIP(lab.Families[i%2])) })
	}
	lab.Must(t, clients.Wait())
	if cable.Faults.Load() == 0 {
		t.Error("the link had no faults")
	}
}

func echoBehindHeader(client *lab.Host, to netip.AddrPort) error {
	conn, err := client.Dial(lab.TCP, to, lab.Patience)
	if err != nil {
		return err
	}
	defer conn.Close()
	for range 5 {
		if reply, err := conn.Ask(); err != nil || reply.Source != conn.Source() {
			return fmt.Errorf("%s is %+v to the endpoint: %w", conn.Source(), reply, err)
		}
		time.Sleep(10 * time.Millisecond)
	}
	return nil
}
