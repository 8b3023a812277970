package transparency

import (
	"fmt"
	"io"
	"net"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/test/lab"
)

// longWait outlasts the relay's longest wait for an endpoint, which is 5 s.
const longWait = 6500 * time.Millisecond

// Health checks, and clients that have a second address to try, go by the result of connect().
func TestHandshakes(t *testing.T) {
	t.Parallel()
	together(t, usual, []scenario{
		{"RefusedStaysRefused", refusedStaysRefused},
		{"SilenceGivesNoHandshake", silenceGivesNoHandshake},
		{"AFullAcceptQueueIsWaitedFor", aFullAcceptQueueIsWaitedFor},
		{"AffinityHoldsForDistantEndpoints", affinityHoldsForDistantEndpoints},
	})
}

func refusedStaysRefused(t *testing.T, w *world) {
	near, far := w.node.AddPod(t, "closed-near"), w.Node2.AddPod(t, "closed-far")
	service := w.Service("closed", near.Endpoint(serverPort), far.Endpoint(serverPort)).WithNodePort()
	w.publish(t, service)
	// In the later rounds, the proxy knows that these endpoints fail.
	for round := 0; round < 5 && !t.Failed(); round++ {
		slices.Concat(w.everyClient(service), w.localhost(service)).expect(t, lab.Refused)
	}
}

func silenceGivesNoHandshake(t *testing.T, w *world) {
	first, second := w.node.AddPod(t, "silent-near"), w.Node2.AddPod(t, "silent-far")
	first.Silence(t)
	second.Silence(t)
	silent := w.Service("silent", first.Endpoint(serverPort), second.Endpoint(serverPort)).WithNodePort()

	// This endpoint is alive, but a policy on its own node lets nobody in.
	isolated := w.Node2.AddPod(t, "isolated")
	addTable(t, w.Node2.Host, chain("filter forward 0", "oifname "+isolated.NodeLink+" drop"))
	denying := w.Service("denying", isolated.Serve(t, serverPort)).WithNodePort()
	w.publish(t, silent, denying)

	all := slices.Concat(w.everyClient(silent), w.localhost(silent), w.everyClient(denying), w.localhost(denying))
	all.expectWithin(t, longWait, lab.Dropped)
}

// A listener whose accept queue is full ignores SYNs. Its clients retransmit them, and are served once it catches up.
func aFullAcceptQueueIsWaitedFor(t *testing.T, w *world) {
	const clientsPerPath = 5
	pod := w.Node2.AddPod(t, "overloaded")
	var listeners []*net.TCPListener
	for _, family := range lab.Families {
		listener, err := pod.ListenTCP(pod.At(family, serverPort))
		lab.Must(t, err)
		t.Cleanup(func() { _ = listener.Close() })
		listeners = append(listeners, listener)
		// A backlog of 0 has room for one connection.
		lab.Must(t, setBacklog(listener, 0))
		filler, err := pod.Dial(lab.TCP, pod.At(family, serverPort), lab.Patience)
		lab.Must(t, err)
		t.Cleanup(func() { _ = filler.Close() })
	}
	service := w.Service("overloaded", pod.Endpoint(serverPort)).WithNodePort()
	w.publish(t, service)

	catchUp := time.AfterFunc(longWait, func() {
		for _, listener := range listeners {
			go acceptAll(listener)
		}
	})
	defer catchUp.Stop()
	all := slices.Concat(w.everyClient(service).only(lab.TCP), w.localhost(service))
	slices.Repeat(all, clientsPerPath).expectWithin(t, longWait+lab.Patience, lab.Answered)
	if pod.TCPCounter(t, "ListenOverflows") == 0 {
		t.Error("the accept queue was never full")
	}
}

func setBacklog(listener *net.TCPListener, backlog int) error {
	raw, err := listener.SyscallConn()
	if err != nil {
		return err
	}
	var refused error
	err = raw.Control(func(fd uintptr) { refused = syscall.Listen(int(fd), backlog) })
	if err != nil {
		return err
	}
	return refused
}

// acceptAll makes room for every client, and answers as an echo server does until the listener is closed.
func acceptAll(listener *net.TCPListener) {
	_ = setBacklog(listener, 1024)
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		go func() {
			defer conn.Close()
			_, _ = fmt.Fprintln(conn, "overloaded", conn.RemoteAddr(), conn.LocalAddr())
			_, _ = io.Copy(conn, conn)
		}()
	}
}

// These endpoints take longer to answer than the relay at first waits, yet none of them has failed.
func affinityHoldsForDistantEndpoints(t *testing.T, w *world) {
	const connections = 6
	site := addDistantHost(t, w.Router, 300*time.Millisecond)
	var endpoints []lab.Backend
	for i := range 3 {
		addresses := spareNetwork.Nth(10 + i)
		hold(t, site, "lo", alone(addresses)...)
		endpoints = append(endpoints, serveAt(t, site, fmt.Sprint("distant-", i), addresses, serverPort))
	}
	service := w.Service("distant", endpoints...).WithNodePort().WithAffinity(600)
	w.publish(t, service)

	w.everyClient(service).check(t, func(p path) error {
		var servers []string
		for range connections {
			reply, err := p.from.Probe(p.protocol, p.to, lab.Patience)
			if err != nil {
				return err
			}
			servers = append(servers, reply.Server)
		}
		if slices.Min(servers) != slices.Max(servers) {
			return fmt.Errorf("the flows went to %v", servers)
		}
		return nil
	})
}
