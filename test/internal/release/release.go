// Package release gives tests the released sluice, built from the repository's history.
package release

import (
	"fmt"
	"os"

	"github.com/sluice-proxy/sluice/internal/released"
	"github.com/sluice-proxy/sluice/test/lab"
)

// Main is lab.Main for a package that uses the release. It builds the release first, because that may need
// modules that the checkout no longer does, and the tests' namespaces have no network to fetch them from.
func Main(m interface{ Run() int }) {
	if _, err := released.Binary(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	lab.Main(m)
}

// Binary returns the path of the released sluice.
func Binary(t lab.TB) string {
	t.Helper()
	path, err := released.Binary()
	lab.Must(t, err)
	return path
}

// Start is Node.StartSluice for the release.
func Start(t lab.TB, node *lab.Node, flags ...string) *lab.Sluice {
	t.Helper()
	daemon := Launch(t, node, flags...)
	daemon.AwaitReady(t)
	return daemon
}

// Launch is Node.LaunchSluice for the release. The lab does not know this daemon: Lab.Settle does not wait for it,
// and Sluice.Restart and Node.CLI run the checkout's binary.
func Launch(t lab.TB, node *lab.Node, flags ...string) *lab.Sluice {
	t.Helper()
	return &lab.Sluice{Process: node.Spawn(t, Binary(t), node.SluiceArgs(flags...)...), Node: node}
}
