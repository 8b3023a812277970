package compat

import (
	"encoding/json"
	"fmt"
	"net"
	"slices"
	"testing"

	"github.com/sluice-proxy/sluice/test/lab"
)

// A successor imports the release's snapshot, and finishes each connection from where the release left it.
func TestATakeoverKeepsConnectionsInEveryPhase(t *testing.T) {
	t.Parallel()
	r := newBusyRelay(t)
	r.awaitEveryPhase(t)
	byTakeover.replace(t, r.daemon, today, busyFlags...)

	lab.Must(t, r.late.SetSilent(false))
	close(r.reading)
	for name, u := range r.uploads {
		err := u.finish()
		if err != nil {
			t.Errorf("the connection that was %s: %v", name, err)
		}
	}
}

// phases are those that a snapshot must show, each in one connection or more.
var phases = facts{"dialing", "dialing again", "copying", "offered", "holding bytes", "half-closed", "staying"}

// With these flags, the relay soon leaves a silent endpoint, but waits a minute for a Service's last one.
var busyFlags = []string{"--handoff-after=500ms", "--dial-timeouts=50ms,1m"}

// busyRelay is a daemon of the release whose TCP connections cannot move on.
type busyRelay struct {
	daemon    *lab.Sluice
	client    *lab.Pod
	web, deaf *lab.Service
	// late is a silent pod. The other endpoints accept, but read nothing until reading is closed.
	late    *lab.Pod
	reading chan struct{}
	uploads map[string]*upload
}

func newBusyRelay(t *testing.T) *busyRelay {
	l := lab.New(t, lab.Options{})
	r := &busyRelay{client: l.Node1.AddPod(t, "client"), late: l.Node2.AddPod(t, "late"), reading: make(chan struct{})}
	digest := func(conn *net.TCPConn) {
		select {
		case <-r.reading:
			answerWithDigest(conn)
		case <-t.Context().Done():
		}
	}
	server := l.Node2.AddPod(t, "server")
	first, second := r.late.Handle(t, 8080, digest), r.late.Handle(t, 8081, digest)
	r.late.Silence(t)
	r.web = l.Service("web", server.Serve(t, 8080))
	silent, twiceSilent := l.Service("silent", first), l.Service("twice-silent", first, second)
	r.deaf = l.Service("deaf", server.Handle(t, 8081, digest)).WithNodePort()
	l.Apply(t, r.web, silent, twiceSilent, r.deaf)
	r.daemon = released.start(t, l.Node1, busyFlags...)

	r.uploads = map[string]*upload{
		"dialing":                  startUpload(t, r.client.Host, silent.ClusterIP(lab.IPv4)),
		"dialing again":            startUpload(t, r.client.Host, twiceSilent.ClusterIP(lab.IPv6)),
		"half-closed":              startUpload(t, r.client.Host, r.deaf.ClusterIP(lab.IPv4)),
		"half-closed on localhost": startUpload(t, l.Node1.Host, r.deaf.NodePort(lab.Loopback.IPv6)),
		"staying":                  startUpload(t, l.Node1.Host, r.deaf.NodePort(lab.Loopback.IPv4)),
	}
	// A pod's half-closed connection is soon handed off. One to a localhost NodePort stays in Go.
	lab.Must(t, r.uploads["half-closed"].conn.CloseWrite())
	lab.Must(t, r.uploads["half-closed on localhost"].conn.CloseWrite())
	return r
}

// stall leaves the relay holding a connection's bytes, so that it cannot finish its offer of a hand-off.
func (r *busyRelay) stall(t *testing.T) {
	t.Helper()
	stalled := startUpload(t, r.client.Host, r.deaf.ClusterIP(lab.IPv6))
	stalled.fillBuffers(t)
	r.uploads[fmt.Sprint("holding bytes from ", stalled.conn.LocalAddr())] = stalled
}

// awaitEveryPhase returns a snapshot that has a connection in each phase.
func (r *busyRelay) awaitEveryPhase(t *testing.T) (state []byte) {
	t.Helper()
	lab.Eventually(t, "a snapshot with a connection in each phase", func() error {
		// Only a young connection is plainly copying.
		r.client.Open(t, lab.TCP, r.web.ClusterIP(lab.IPv4))
		state = borrowSnapshot(t, r.daemon.Node)
		missing := phases.without(phasesIn(t, state))
		// On a busy machine this can take several tries, as the kernel may get a connection before it stalls.
		if slices.Contains(missing, "holding bytes") {
			r.stall(t)
		}
		if len(missing) > 0 {
			return fmt.Errorf("none is %q", []string(missing))
		}
		return nil
	})
	return state
}

func phasesIn(t *testing.T, state []byte) (seen facts) {
	t.Helper()
	var snapshot struct {
		TCP struct {
			Connections []struct {
				Dialing, Offered, Stays bool
				Tried                   []string
				Client                  struct {
					Held   []byte
					Passed bool
				}
			}
		}
	}
	lab.Must(t, json.Unmarshal(state, &snapshot))
	for _, c := range snapshot.TCP.Connections {
		for phase, shown := range map[string]bool{
			"dialing":       c.Dialing && len(c.Tried) == 0,
			"dialing again": c.Dialing && len(c.Tried) > 0,
			"copying":       !c.Dialing && !c.Offered && !c.Stays,
			"offered":       c.Offered,
			"holding bytes": len(c.Client.Held) > 0,
			"half-closed":   c.Client.Passed,
			"staying":       c.Stays,
		} {
			if shown {
				seen.add("%s", phase)
			}
		}
	}
	return seen
}
