// Package compat holds today's sluice to what the release offered, and upgrades from the release's binary and back.
package compat

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"slices"
	"testing"

	"github.com/sluice-proxy/sluice/test/internal/release"
	"github.com/sluice-proxy/sluice/test/lab"
)

func TestMain(m *testing.M) { release.Main(m) }

// build is one of the two binaries that the tests compare.
type build struct {
	binary func(lab.TB) string
	launch func(lab.TB, *lab.Node, ...string) *lab.Sluice
}

var (
	released = build{release.Binary, release.Launch}
	today    = build{lab.Binary, func(t lab.TB, node *lab.Node, flags ...string) *lab.Sluice {
		return node.LaunchSluice(t, flags...)
	}}
)

// start returns once a daemon of this build serves the node, also if it had to take the node over.
func (b build) start(t *testing.T, node *lab.Node, flags ...string) *lab.Sluice {
	t.Helper()
	daemon := b.launch(t, node, flags...)
	// The node's /readyz may be answered by a predecessor, so ask who holds the node.
	lab.Within(t, 4*lab.Patience, "the new daemon to serve", func() error {
		if daemon.Exited() {
			t.Fatalf("the new daemon exited: %v", daemon.Wait())
		}
		response, err := getFromSocket(controlSocket(node), "/v1/status")
		if err != nil {
			return err
		}
		var status struct {
			PID   int
			Phase string
		}
		lab.Must(t, json.Unmarshal([]byte(response.Body), &status))
		if status.PID != daemon.PID() || status.Phase != "serving" {
			return fmt.Errorf("process %d is %s", status.PID, status.Phase)
		}
		return nil
	})
	daemon.AwaitReady(t)
	return daemon
}

// report runs one of this build's tools against the node's state, and returns its JSON.
func (b build) report(t *testing.T, node *lab.Node, args ...string) []byte {
	t.Helper()
	paths := []string{"--state-dir=" + node.StateDir, "--bpffs=" + node.BPFFS}
	return b.runForJSON(t, node, slices.Concat(args, paths)...)
}

// runForJSON leaves the exit status aside, which may only repeat a verdict.
func (b build) runForJSON(t *testing.T, node *lab.Node, args ...string) []byte {
	t.Helper()
	result := node.TryExec(t, nil, b.binary(t), slices.Concat(args, []string{"-o", "json"})...)
	if !json.Valid([]byte(result.Stdout)) {
		t.Fatalf("sluice %v printed no JSON: %s", args, result)
	}
	return []byte(result.Stdout)
}

func controlSocket(node *lab.Node) string { return filepath.Join(node.StateDir, "admin.sock") }

// getFromSocket fetches a route from an HTTP server on a Unix socket.
func getFromSocket(socket, route string) (lab.Response, error) {
	client := http.Client{Timeout: lab.Patience, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", socket)
		},
	}}
	response, err := client.Get("http://sluice" + route)
	if err != nil {
		return lab.Response{}, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return lab.Response{Status: response.StatusCode, Header: response.Header, Body: string(body)}, err
}
