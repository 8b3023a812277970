package compat

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"path/filepath"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/test/lab"
)

// phases are those that a snapshot must show, each in one connection or more.
var phases = facts{"dialing", "dialing again", "copying", "offered", "holding bytes", "half-closed", "staying"}

// The golden file is what a successor of the release must be able to read. Ports and ages differ from run to run,
// so it is compared with the release's by its shape. Today's snapshot is free to differ.
func TestSnapshotOfTheRelease(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{})
	client, server, dead := l.Node1.AddPod(t, "client"), l.Node2.AddPod(t, "server"), l.Node2.AddPod(t, "dead")
	dead.Silence(t)
	web := l.Service("web", server.Serve(t, 8080)).WithNodePort()
	silent := l.Service("silent", dead.Endpoint(8080))
	twiceSilent := l.Service("twice-silent", dead.Endpoint(8080), dead.Endpoint(8081))
	deaf := l.Service("deaf", server.Handle(t, 8081, func(*net.TCPConn) { <-t.Context().Done() }))
	l.Apply(t, web, silent, twiceSilent, deaf)
	released.start(t, l.Node1, "--handoff-after=500ms", "--dial-timeouts=50ms,1m")

	dial := func(service *lab.Service, family lab.Family) *net.TCPConn {
		conn, err := client.Dial(lab.TCP, service.ClusterIP(family), lab.Patience)
		lab.Must(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		return conn.Conn.(*net.TCPConn)
	}
	dial(silent, lab.IPv4)
	dial(twiceSilent, lab.IPv6)
	lab.Must(t, dial(deaf, lab.IPv4).CloseWrite())
	l.Node1.Open(t, lab.TCP, web.NodePort(lab.Loopback.IPv4))
	// No buffer on the way takes this much, so the relay is left holding bytes and cannot finish its offer.
	stalled := dial(deaf, lab.IPv6)
	lab.Must(t, stalled.SetWriteDeadline(time.Now().Add(time.Second)))
	if _, err := stalled.Write(make([]byte, 32<<20)); lab.OutcomeOf(err) != lab.Dropped {
		t.Fatalf("a write that nobody reads ended with %v, want a timeout", err)
	}

	var state []byte
	lab.Eventually(t, "a snapshot with a connection in each phase", func() error {
		client.Open(t, lab.TCP, web.ClusterIP(lab.IPv4))
		state = borrowSnapshot(t, l.Node1)
		if missing := phases.without(phasesIn(t, state)); len(missing) > 0 {
			return fmt.Errorf("none is %q", []string(missing))
		}
		return nil
	})

	const name = "snapshot.json"
	var indented bytes.Buffer
	lab.Must(t, json.Indent(&indented, state, "", "  "))
	updateGolden(t, name, indented.String()+"\n")
	golden, seen := phasesIn(t, readGolden(t, name)), phasesIn(t, state)
	golden.addShape(t, "snapshot", readGolden(t, name))
	seen.addShape(t, "snapshot", state)
	expectSame(t, name, golden, seen)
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

// borrowSnapshot plays a successor as far as the snapshot. Then it hangs up, and the daemon carries on.
func borrowSnapshot(t *testing.T, node *lab.Node) []byte {
	t.Helper()
	conn, err := new(net.Dialer).DialContext(t.Context(), "unixpacket", filepath.Join(node.StateDir, "takeover.sock"))
	lab.Must(t, err)
	defer conn.Close()
	lab.Must(t, conn.SetDeadline(time.Now().Add(lab.Patience)))
	exchange(t, conn, "hello", "listeners")
	return exchange(t, conn, "export", "snapshot")
}

// exchange sends a request of takeover protocol 1, and returns the data of the answer.
func exchange(t *testing.T, conn net.Conn, request, want string) []byte {
	t.Helper()
	_, err := fmt.Fprintf(conn, `{"kind":%q,"versions":[1],"leaseNanoseconds":%d}`, request, lab.Patience)
	lab.Must(t, err)
	packet := make([]byte, 4096)
	n, err := conn.Read(packet)
	lab.Must(t, err)
	var header struct {
		Kind               string
		Descriptors, Bytes int
	}
	lab.Must(t, json.Unmarshal(packet[:n], &header))
	if header.Kind != want {
		t.Fatalf("the daemon answered %s with %s", request, packet[:n])
	}
	// Descriptors come in packets of one byte. A plain read makes the kernel close them.
	const descriptorsPerPacket = 253
	padding := (header.Descriptors + descriptorsPerPacket - 1) / descriptorsPerPacket
	data := make([]byte, padding+header.Bytes)
	_, err = io.ReadFull(conn, data)
	lab.Must(t, err)
	return data[padding:]
}
