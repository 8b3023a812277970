package compat

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/test/lab"
)

// heldBytes matches a stream's unsent bytes, of which the golden file needs only the first few.
var heldBytes = regexp.MustCompile(`("held":"[^"]{32})[^"]*`)

// The golden file is what a successor of the release must be able to read. Ports and ages differ from run to run,
// so it is compared with the release's by its shape. Package userspace checks that today's snapshot has all its keys.
func TestSnapshotOfTheRelease(t *testing.T) {
	t.Parallel()
	state := heldBytes.ReplaceAll(newBusyRelay(t).awaitEveryPhase(t), []byte("$1"))

	const name = "snapshot.json"
	var indented bytes.Buffer
	lab.Must(t, json.Indent(&indented, state, "", "  "))
	updateGolden(t, name, indented.String()+"\n")
	golden, seen := phasesIn(t, readGolden(t, name)), phasesIn(t, state)
	golden.addShape(t, "snapshot", readGolden(t, name))
	seen.addShape(t, "snapshot", state)
	golden.add("version %d", versionOf(t, readGolden(t, name)))
	seen.add("version %d", versionOf(t, state))
	expectSame(t, name, golden, seen)
}

func versionOf(t *testing.T, state []byte) int {
	t.Helper()
	var snapshot struct{ Version int }
	lab.Must(t, json.Unmarshal(state, &snapshot))
	return snapshot.Version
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
