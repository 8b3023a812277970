// Package inspect makes the reports of the operator's tools. They come from the
// pinned maps, so they work without the daemon, which only adds detail.
package inspect

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/sluice-proxy/sluice/pkg/internal/app/config"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostcheck"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/store"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/admin"
)

// Node is sluice's state in this network namespace.
type Node struct {
	stateDir, pinDir string
	kernel           *datapath.Reader
	// daemon is nil when none answers, and silence then says why.
	daemon  *admin.Status
	silence error
}

// daemonTimeout keeps a frozen daemon from freezing the tools.
const daemonTimeout = 2 * time.Second

// Open opens the node's state.
func Open(ctx context.Context, paths config.Paths) (*Node, error) {
	if err := hostcheck.CheckPrivileges(); err != nil {
		return nil, err
	}
	n := &Node{stateDir: paths.StateDir}
	ctx, cancel := context.WithTimeout(ctx, daemonTimeout)
	defer cancel()
	status, err := admin.FetchStatus(ctx, paths.StateDir)
	n.silence = err
	if err == nil {
		n.daemon, paths.BPFFS = &status, status.BPFFS
	}
	if n.pinDir, err = store.Dir(paths.BPFFS); err != nil {
		return nil, err
	}
	// A daemon that still waits for its first list from the API server has a status to report, but no maps yet.
	n.kernel, err = datapath.OpenReader(n.pinDir)
	if err != nil && (n.daemon == nil || !errors.Is(err, store.ErrNoState)) {
		return nil, err
	}
	return n, nil
}

// Close releases the maps.
func (n *Node) Close() {
	if n.kernel != nil {
		_ = n.kernel.Close()
	}
}

var errNotSynced = errors.New("the daemon has not written its first state yet (see `sluice status`)")

func addrTexts(addrs []netip.AddrPort) []string {
	texts := make([]string, len(addrs))
	for i, addr := range addrs {
		texts[i] = addr.String()
	}
	return texts
}

// removeCommand removes the rules of a kube-proxy that has stopped.
const removeCommand = "sluice remove-kube-proxy-rules"
