package daemon

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/app/config"
	"github.com/sluice-proxy/sluice/pkg/internal/app/takeover"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostcheck"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostnet"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/nftables"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/store"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/admin"
)

const (
	// kubeProxySettling lets kube-proxy write its second IP family.
	kubeProxySettling = time.Second
	// lastRequests is how long the connections of format 1 get to end, once kube-proxy has the new ones.
	lastRequests = 5 * time.Second
	drainPoll    = 250 * time.Millisecond
)

// Cleanup removes all that any release of sluice has made in this network
// namespace. Given a timeout, it first passes the node to kube-proxy without a gap.
func Cleanup(ctx context.Context, paths config.Paths, timeout time.Duration, log *slog.Logger) error {
	if err := hostcheck.CheckPrivileges(); err != nil {
		return err
	}
	pinDir, err := store.Dir(paths.BPFFS)
	if err != nil {
		return err
	}
	return takeover.Cleanup(paths.StateDir, log, func() error {
		if timeout > 0 {
			if err := awaitKubeProxy(ctx, timeout); err != nil {
				return err
			}
			if err := drain(ctx, pinDir); err != nil && !errors.Is(err, store.ErrNoState) {
				log.Warn("cannot let the last connections end", "error", err)
			}
		}
		return errors.Join(hostnet.Cleanup(pinDir), nftables.Remove(), store.Remove(pinDir), admin.Remove(paths.StateDir))
	})
}

func awaitKubeProxy(ctx context.Context, timeout time.Duration) error {
	for deadline := time.Now().Add(timeout); time.Now().Before(deadline) && ctx.Err() == nil; time.Sleep(standbyPoll) {
		if rules, err := hostcheck.KubeProxyRules(); len(rules) > 0 || err != nil {
			time.Sleep(kubeProxySettling)
			return err
		}
	}
	return fmt.Errorf("kube-proxy wrote no rules within %s, so sluice's programs stay and keep serving", timeout)
}

// drain leaves new flows to kube-proxy, and waits a little for the connections of format 1.
// All others are conntrack's, and carry on without sluice.
func drain(ctx context.Context, pinDir string) error {
	kernel, err := datapath.OpenReader(pinDir)
	if err != nil {
		return err
	}
	defer kernel.Close()
	if err := kernel.Retire(); err != nil {
		return err
	}
	isOpen := func(flow datapath.Flow) bool { return flow.Protocol == model.TCP && flow.State != "closed" }
	for deadline := time.Now().Add(lastRequests); time.Now().Before(deadline) && ctx.Err() == nil; time.Sleep(drainPoll) {
		if flows, err := kernel.Format1Flows(); !slices.ContainsFunc(flows, isOpen) {
			return err
		}
	}
	return nil
}
