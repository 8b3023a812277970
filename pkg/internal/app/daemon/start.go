package daemon

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/pkg/internal/app/takeover"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostcheck"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostnet"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/admin"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/version"
	"github.com/sluice-proxy/sluice/userspace"
)

// serve claims the node and holds it until ctx ends or a successor comes.
func (d *daemon) serve(ctx context.Context) error {
	c := d.config
	node, err := takeover.Join(ctx, takeover.Options{
		StateDir: c.StateDir, BPFFS: c.BPFFS, Instance: c.Instance, Format: datapath.FormatVersion,
		Timeout: c.TakeoverTimeout, Log: d.log,
	})
	if err != nil {
		return err
	}
	defer node.Close()
	defer d.stop()
	if node.Owner() {
		if err := d.awaitSourceAsOwner(ctx, node); err != nil {
			return err
		}
	}
	select {
	case <-ctx.Done():
		return nil
	case <-d.controller.Listed():
	}
	if err := d.start(ctx, node); err != nil {
		return err
	}
	return node.Serve(ctx, incumbent{d})
}

// awaitSourceAsOwner answers health probes and takeover requests until the source has delivered its first full list.
// Otherwise a daemon that cannot reach the API server could not be replaced by one that is configured correctly.
func (d *daemon) awaitSourceAsOwner(ctx context.Context, node *takeover.Node) error {
	// A running kube-proxy holds the health and metrics ports, so stand by first instead of failing to bind them. An
	// error can be ignored here, because takeNode makes the same check and logs it.
	if leftovers, err := hostcheck.KubeProxyRules(); err == nil {
		d.noteKubeProxy(leftovers)
	}
	if err := errors.Join(d.listen(nil), d.load()); err != nil {
		return err
	}
	waiting, stop := context.WithCancel(ctx)
	defer stop()
	go func() {
		select {
		case <-d.controller.Listed():
			stop()
		case <-waiting.Done():
		}
	}()
	return node.Serve(waiting, incumbent{d})
}

func (d *daemon) start(ctx context.Context, node *takeover.Node) error {
	inherited, err := node.Begin(ctx)
	if err != nil {
		return err
	}
	report, err := d.takeNode(node)
	if err != nil {
		inherited.Close()
		return err
	}
	d.noteMigration(report)
	tuneNode(d.config, d.log)
	// Leave the stage "starting" before accepting. Health checks may be queued on the inherited listeners, and must not
	// be told that the node is not ready.
	d.advance(onStart)
	if err := d.listen(inherited); err != nil {
		return err
	}
	d.startTasks()
	d.startFlowLog()
	d.recorder.Note("Starting", "sluice "+version.Get().Version+" serves this node")
	d.log.Info("serving", "node", d.config.Settings.NodeName, "version", version.Get().Version, "hook",
		d.host.Status().Hook)
	go trimMemory()
	return nil
}

// takeNode fills the maps, attaches the programs and starts the relay.
func (d *daemon) takeNode(node *takeover.Node) (report datapath.Report, err error) {
	if err := d.load(); err != nil {
		return report, err
	}
	data := d.data.Load()
	d.checkFirewall()
	if err := d.checkForKubeProxy(); err != nil {
		return report, err
	}
	d.controller.Resume()
	// Without the nftables table no flow would be translated. Fail now, while a predecessor can still carry on.
	if err := data.kernel.Err(); err != nil {
		return report, err
	}
	succeed := d.succeed
	if data.kernel.Upgrades() && node.HasPredecessor() {
		succeed = d.succeedFormat1
	}
	if err := succeed(node); err != nil {
		return report, err
	}
	return data.kernel.Commit()
}

// succeed takes the relay's namespace and connections from the predecessor, if there is one, and attaches the programs.
// After a failure before node.Commit, the predecessor undoes it all and carries on.
func (d *daemon) succeed(node *takeover.Node) error {
	if err := d.importRelay(node); err != nil {
		return err
	}
	if err := d.attach(); err != nil {
		return err
	}
	if err := node.Commit(); err != nil {
		return err
	}
	return d.data.Load().relay.Start()
}

// format1Overlap lets a daemon of format 1 accept and dial the last connections that reached it.
const format1Overlap = 300 * time.Millisecond

// succeedFormat1 takes over from a daemon of format 1. It attaches the programs before it imports the connections, the
// reverse of succeed. Connections in the old relay's accept queue cannot be imported, so new flows must stop arriving
// there first.
func (d *daemon) succeedFormat1(node *takeover.Node) error {
	relay := d.data.Load().relay
	if err := relay.Start(); err != nil {
		return err
	}
	if err := d.attach(); err != nil {
		return err
	}
	time.Sleep(format1Overlap)
	relay.Pause()
	if err := d.importRelay(node); err != nil {
		return err
	}
	if err := node.Commit(); err != nil {
		return err
	}
	relay.Resume()
	return nil
}

func (d *daemon) importRelay(node *takeover.Node) error {
	snapshot, err := node.Receive()
	if snapshot == nil {
		return err
	}
	d.tookOver.Add(1)
	err = d.data.Load().relay.Import(snapshot)
	// The predecessor's snapshot has a version that this release cannot read, as in a rollback. Take over anyway, and
	// lose the connections that were in its relay.
	if errors.Is(err, contract.ErrSnapshotVersion) {
		d.warn("ConnectionsLost", err.Error())
		return nil
	}
	return err
}

// load makes the data plane, unless it is there.
func (d *daemon) load() error {
	if d.data.Load() != nil {
		return nil
	}
	c := d.config
	kernel, err := datapath.Open(datapath.Options{
		PinDir: d.pinDir, MaxFlows: c.MaxFlows, UDPIdle: c.UDPIdle,
		Handoff: c.Handoff, Bypass: c.Bypass, Meters: c.MetricsPerService,
		Log: d.log,
	})
	if err != nil {
		return err
	}
	sockets, err := userspace.New(contract.Config{
		Kernel: kernel.Kernel(), DNSCache: kernel.DNSCache(), Log: d.log, DialTimeouts: c.DialTimeouts,
		MaxDelay: c.RelayMaxDelay,
		UDPIdle:  c.UDPIdle, Handoff: c.Handoff, HandoffDelay: c.HandoffAfter, DNS: c.DNS,
		NeedPods: d.needPods,
	})
	if err != nil {
		return errors.Join(err, kernel.Close())
	}
	d.kernelPlane.Plane, d.relayPlane.Plane = kernel.Writer, sockets
	d.data.Store(&dataPlane{kernel: kernel, relay: sockets})
	return nil
}

func (d *daemon) attach() error {
	data := d.data.Load()
	kernel := data.kernel
	namespace, err := data.relay.Namespace()
	if err := errors.Join(err, kernel.CatchUp()); err != nil {
		return err
	}
	return d.host.Attach(kernel.Programs(), namespace, func(state *hostnet.State) error {
		addresses := make([]netip.Addr, len(state.Addresses))
		for i, address := range state.Addresses {
			addresses[i] = address.Addr
		}
		d.nodePorts.SetAddresses(addresses)
		d.catalog.SetHost(d.config.Settings.NodeName, addresses)
		return kernel.SetHost(state)
	})
}

// listen opens the HTTP servers and the control socket, unless they are open.
func (d *daemon) listen(inherited takeover.Listeners) error {
	if d.admin != nil {
		return nil
	}
	control, err := admin.Listen(d.config.StateDir, inherited[controlSocket])
	if err != nil {
		return err
	}
	delete(inherited, controlSocket)
	d.admin = admin.Serve(control, admin.Sources{
		Status: d.status, Lost: d.lostFlows, Catalog: &d.catalog, ExplainName: d.explainName,
		RemoveKubeProxyRules: d.requestRemoval,
	}, d.log)
	return d.sites.open(inherited)
}

func (d *daemon) stopListening() {
	d.sites.close()
	if d.admin != nil {
		_ = d.admin.Close()
		d.admin = nil
	}
}

func (d *daemon) noteMigration(report datapath.Report) {
	d.migration.Store(&report)
	if len(report.Migrated) > 0 {
		d.log.Info("migrated the stored state", "from", report.Found, "entries", report.Migrated)
	}
	if lost := report.Lost[datapath.FlowTable]; report.Newer || lost > 0 {
		d.warn("FlowsLost", fmt.Sprintf("%d flows could not be carried over from the stored state of format %d; "+
			"`sluice flows --lost` lists them", lost, report.Found))
	}
}

// stop hands off or drains the relay's connections, then stops the tasks and closes the listeners and the data plane.
func (d *daemon) stop() {
	d.advance(onStop)
	if data := d.data.Load(); data != nil {
		grace, cancel := context.WithTimeout(context.Background(), d.config.ShutdownGrace)
		defer cancel()
		data.relay.Shutdown(grace)
	}
	d.tasks.stop()
	d.flowLogTask.stop()
	d.controller.Hold()
	d.stopListening()
	d.host.Close()
	if data := d.data.Swap(nil); data != nil {
		_ = data.kernel.Close()
	}
}
