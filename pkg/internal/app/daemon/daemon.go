// Package daemon is `sluice run`: it wires the source, the controller and the
// planes together, and takes them through the life of a process.
//
//	lifecycle.go  the stages of that life, and the events that lead from one to the next
//	start.go      claim the node, sync, attach, and start the relay
//	tasks.go      what runs in the background while this daemon owns the node
//	incumbent.go  give the node to a successor
//	standby.go    leave the node to kube-proxy, or take it from one that has stopped
//	names.go      the cluster domain, and what the tools ask about DNS
//	sites.go      health, metrics and probes
package daemon

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/app/config"
	"github.com/sluice-proxy/sluice/pkg/internal/app/takeover"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/controller"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/kube"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/manifests"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/source"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostcheck"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostnet"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/store"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/admin"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/flowlog"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/health"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/metrics"
)

type daemon struct {
	config  *config.Config
	log     *slog.Logger
	started time.Time
	pinDir  string

	recorder   *kube.Recorder
	tracker    *health.Tracker
	controller *controller.Controller
	host       *hostnet.Host
	nodePorts  *health.NodePorts
	localhost  *localhostPorts
	catalog    admin.Catalog
	sites      *sites
	admin      *admin.Server
	tasks      tasks
	// flowLog is nil without --flow-log.
	flowLog     *flowlog.Sink
	flowLogTask tasks
	lostEvents  atomic.Uint64
	// removals carries the requests to remove kube-proxy's rules.
	removals chan chan<- removal

	// The data plane is loaded only once this daemon may write the node's state, which is after the controller is made.
	// So the controller starts on hold, with pointers to these two wrappers, and load fills them in.
	kernelPlane, relayPlane struct{ model.Plane }
	data                    atomic.Pointer[dataPlane]

	life                      *lifecycle
	migration                 atomic.Pointer[datapath.Report]
	domain                    atomic.Pointer[contract.Domain]
	tookOver, failedTakeovers atomic.Uint64
}

type dataPlane struct {
	kernel *datapath.Datapath
	relay  contract.Relay
}

// Run serves the node until ctx ends. What it has set up in the kernel stays, and
// keeps serving.
func Run(ctx context.Context, c *config.Config, log *slog.Logger) error {
	if err := hostcheck.Preflight(c.BPFFS); err != nil {
		return err
	}
	ctx, stop, err := untilConfigChanges(ctx, c.File)
	if err != nil {
		return err
	}
	defer stop()
	// The controller outlives ctx, for the connections that are still draining.
	controlling, end := context.WithCancel(context.WithoutCancel(ctx))
	defer end()
	d, err := assemble(controlling, c, log)
	if err != nil {
		return err
	}
	closeProbe, err := d.serveProbe()
	if err != nil {
		return err
	}
	defer closeProbe()
	defer d.sites.pool.Drain(lastAnswers)
	var background sync.WaitGroup
	background.Go(func() { _ = d.controller.Run(controlling) })
	err = d.serve(ctx)
	end()
	background.Wait()
	return d.finish(ctx, err)
}

// finish keeps a replaced daemon alive, or the kubelet would start it again.
func (d *daemon) finish(ctx context.Context, err error) error {
	if errors.Is(err, takeover.ErrReplaced) {
		d.advance(onIdle)
		d.log.Info("a later daemon serves this node, so this one idles until it is stopped")
		<-ctx.Done()
		return nil
	}
	if cause := context.Cause(ctx); errors.Is(cause, errConfigChanged) {
		return cause
	}
	if ctx.Err() != nil {
		return nil
	}
	return err
}

var errConfigChanged = errors.New("the configuration file has changed, so the daemon stops to be started again")

func untilConfigChanges(parent context.Context, file string) (context.Context, func(), error) {
	ctx, cancel := context.WithCancelCause(parent)
	stop := func() { cancel(nil) }
	if file == "" {
		return ctx, stop, nil
	}
	changed, err := config.WatchFile(ctx, file)
	if err != nil {
		stop()
		return nil, nil, err
	}
	go func() {
		select {
		case <-changed:
			cancel(errConfigChanged)
		case <-ctx.Done():
		}
	}()
	return ctx, stop, nil
}

// assemble makes every part that touches nothing on the node.
func assemble(ctx context.Context, c *config.Config, log *slog.Logger) (_ *daemon, err error) {
	d := &daemon{config: c, log: log, started: time.Now(), life: newLifecycle(), tracker: health.NewTracker(c.SyncPeriod)}
	d.migration.Store(new(datapath.Report))
	d.domain.Store(&contract.Domain{Name: c.DNS.ClusterDomain, State: contract.DomainUnconfirmed})
	if d.pinDir, err = store.Dir(c.BPFFS); err != nil {
		return nil, err
	}
	if c.FlowLog != "" {
		if d.flowLog, err = flowlog.OpenFile(c.FlowLog); err != nil {
			return nil, fmt.Errorf("--flow-log: %w", err)
		}
	}
	d.removals = make(chan chan<- removal)
	objects, err := d.openSource(ctx)
	if err != nil {
		return nil, err
	}
	registry := prometheus.NewRegistry()
	observer := metrics.NewMonitor(d.tracker, metrics.NewProxy(registry), d.recorder)
	d.sites = newSites(d, observer.Handler(d.nodeReady), registry)
	d.nodePorts = health.NewNodePorts(d.tracker, d.sites.setNodePorts)
	d.localhost = newLocalhostPorts(d.warn, log)
	d.host = hostnet.New(hostnet.Options{PinDir: d.pinDir, Log: log})
	d.controller = controller.New(controller.Options{
		Source: objects, Settings: c.Settings, Observer: observer, SyncPeriod: c.SyncPeriod, Held: true, Log: log,
		// The relay must know a Service before the kernel sends it that Service's flows.
		Planes: []controller.Plane{
			{Plane: &d.relayPlane, Name: "relay"},
			{Plane: &d.kernelPlane, Name: "kernel"},
			{Plane: d.host, Name: "routes", Auxiliary: true},
			{Plane: d.nodePorts, Name: "health checks", Auxiliary: true},
			{Plane: d.localhost, Name: "localhost", Auxiliary: true},
			{Plane: &d.catalog, Name: "catalog", Auxiliary: true},
		},
	})
	metrics.RegisterProcess(registry)
	registry.MustRegister(metrics.Controller(d.controller.Status), metrics.DataPlane(d.traffic), metrics.Daemon(d.figures))
	return d, nil
}

func (d *daemon) openSource(ctx context.Context) (source.Source, error) {
	nodeName := d.config.Settings.NodeName
	if d.config.Manifests != "" {
		return manifests.New(d.config.Manifests, nodeName, d.log)
	}
	rest, err := kube.Config(d.config.API)
	if err != nil {
		return nil, err
	}
	client, err := kube.NewClient(rest)
	if err != nil {
		return nil, fmt.Errorf("make a client of the API server: %w", err)
	}
	d.recorder = kube.NewRecorder(ctx, client.EventSink(), nodeName)
	return source.NewAPIServer(client, nodeName, d.log), nil
}

// warn tells the operator of a fault, in the log and in an Event.
func (d *daemon) warn(reason, message string) {
	d.log.Warn(message)
	d.recorder.Warn(reason, message)
}

func (d *daemon) needPods(service model.ServiceName) {
	d.log.Info("holding connections until the Service has an endpoint", "service", service.String())
	d.recorder.NeedPods(service, d.catalog.UID(service))
}
