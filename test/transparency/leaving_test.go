package transparency

import (
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/test/lab"
)

// The steps are those of deploy/switch.sh. In the control, one kube-proxy follows another.
func TestGoingBackToKubeProxy(t *testing.T) {
	t.Parallel()
	w := newWorld(t, lab.Options{APIServer: true}, "--shutdown-grace-period=1s")
	accepted := make(chan net.Conn, 1)
	endpoint := w.Node2.AddPod(t, "quiet").Handle(t, serverPort, func(conn *net.TCPConn) {
		accepted <- conn
		<-t.Context().Done()
	})
	var streams, datagrams, loopback paths
	for _, lane := range []string{"relay", "direct"} {
		quiet := w.Service("quiet-"+lane, endpoint).WithNodePort().WithLane(lane)
		echoing := w.Service("echoing-"+lane, w.server).WithNodePort().WithLane(lane)
		w.Apply(t, quiet, echoing)
		streams = append(streams, w.everyClient(quiet).only(lab.TCP)...)
		datagrams = append(datagrams, w.everyClient(echoing).only(lab.UDP)...)
		loopback = append(loopback, w.localhost(quiet)...)
	}

	// The modes take turns, so that they can share the API server.
	for _, mode := range []lab.KubeProxyMode{lab.NFTables, lab.IPTables} {
		t.Run(string(mode), func(t *testing.T) {
			w.mode = mode
			old := w.start(t)
			// Either end may be the first to speak again, so each path has a connection for each case.
			clientFirst, serverFirst := openIdle(t, streams, accepted), openIdle(t, streams, accepted)
			var local []idleConnection
			if !control || mode == lab.IPTables { // kube-proxy's nftables mode has no localhost NodePorts.
				local = openIdle(t, loopback, accepted)
			}
			flows := map[*lab.Conn]lab.Reply{}
			for _, p := range datagrams {
				conn, reply := p.from.Open(t, p.protocol, p.to)
				flows[conn] = reply
			}

			switchToKubeProxy(t, w, old)

			expectEach(t, clientFirst, func(c idleConnection) error { return converse(c.client, c.server) })
			expectEach(t, serverFirst, func(c idleConnection) error { return converse(c.server, c.client) })
			expectEach(t, local, idleConnection.carriesOnOrIsReset)
			for conn, reply := range flows {
				lab.Expect(t, conn, reply)
			}
			w.everyClient(w.web).expect(t, lab.Answered)
		})
	}
}

// switchToKubeProxy replaces a proxy with kube-proxy, which leaves the node again when t ends.
func switchToKubeProxy(t *testing.T, w *world, old *lab.Process) {
	t.Helper()
	if control {
		old.Kill()
	} else {
		old.Stop(t)
	}
	kubeProxy := w.node.StartKubeProxy(t, w.mode)
	t.Cleanup(func() {
		kubeProxy.Kill()
		w.node.LaunchKubeProxy(t, w.mode, "--cleanup").AwaitExit(t)
	})
	if control {
		return
	}
	result := w.node.CLI(t, "cleanup", "--wait-for-kube-proxy=1m")
	if result.Code != 0 {
		t.Fatalf("cleanup: %s", result)
	}
}

// An idleConnection has a reader waiting at each end. Neither would learn of a break by itself.
type idleConnection struct {
	path           path
	client, server waitingEnd
}

type waitingEnd struct {
	net.Conn
	// read gives the result of reading one byte.
	read chan error
}

// openIdle opens a connection on each path. Their server passes its ends on through accepted.
func openIdle(t *testing.T, all paths, accepted <-chan net.Conn) []idleConnection {
	t.Helper()
	var connections []idleConnection
	for _, p := range all {
		client, err := p.from.Dial(p.protocol, p.to, lab.Patience)
		lab.Must(t, err)
		t.Cleanup(func() { _ = client.Close() })
		select {
		case server := <-accepted:
			lab.Must(t, converse(waitAt(client), waitAt(server)))
			connections = append(connections, idleConnection{p, waitAt(client), waitAt(server)})
		case <-time.After(lab.Patience):
			t.Fatalf("%s: the endpoint accepted no connection", p)
		}
	}
	return connections
}

func waitAt(conn net.Conn) waitingEnd {
	end := waitingEnd{conn, make(chan error, 1)}
	go func() {
		_, err := io.ReadFull(conn, make([]byte, 1))
		end.read <- err
	}()
	return end
}

var errStillWaiting = errors.New("the reader still waits")

func (e waitingEnd) result(timeout time.Duration) error {
	select {
	case err := <-e.read:
		return err
	case <-time.After(timeout):
		return errStillWaiting
	}
}

// converse sends one byte each way.
func converse(first, second waitingEnd) error {
	for _, turn := range [][2]waitingEnd{{first, second}, {second, first}} {
		speaker, listener := turn[0], turn[1]
		_, err := speaker.Write([]byte{'.'})
		if err == nil {
			err = listener.result(lab.Patience)
		}
		if err != nil {
			return fmt.Errorf("send to %s: %w", listener.LocalAddr(), err)
		}
	}
	return nil
}

// carriesOnOrIsReset is for a connection that may end with the daemon, whose sockets carry it.
func (c idleConnection) carriesOnOrIsReset() error {
	atClient := c.client.result(silence)
	if errors.Is(atClient, errStillWaiting) {
		return converse(c.server, c.client)
	}
	atServer := c.server.result(lab.Patience)
	if lab.OutcomeOf(atClient) != lab.Reset || lab.OutcomeOf(atServer) != lab.Reset {
		return fmt.Errorf("want a reset at both ends: the client read %w, and the server %w", atClient, atServer)
	}
	return nil
}

// expectEach checks all connections at once.
func expectEach(t *testing.T, connections []idleConnection, try func(idleConnection) error) {
	t.Helper()
	var all paths
	for _, c := range connections {
		all = append(all, c.path)
	}
	all.check(t, func(p path) error { return try(connections[slices.Index(all, p)]) })
}
