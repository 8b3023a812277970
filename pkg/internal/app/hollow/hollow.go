// Package hollow runs the control plane of many nodes in one process, to load an
// API server as that many daemons would. It touches nothing on the machine.
package hollow

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/rest"

	"github.com/sluice-proxy/sluice/pkg/internal/app/config"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/controller"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/kube"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/source"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/admin"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/health"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/httpd"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/metrics"
)

// MostNodes is twice the size of the largest cluster that Kubernetes supports.
const MostNodes = 10000

type node struct {
	name       string
	controller *controller.Controller
	tracker    *health.Tracker
	health     http.Handler
}

// Run runs the nodes until ctx ends. One port serves them all: /metrics with a node
// label, /healthz and /readyz for all together, and /nodes/NAME/healthz and the like.
func Run(ctx context.Context, c *config.Config, count int, log *slog.Logger) error {
	if count < 1 || count > MostNodes {
		return fmt.Errorf("--nodes: %d is not from 1 to %d", count, MostNodes)
	}
	if c.Manifests != "" {
		return errors.New("--manifests: hollow nodes need an API server")
	}
	server, err := kube.Config(c.API)
	if err != nil {
		return err
	}
	registry := prometheus.NewRegistry()
	metrics.RegisterProcess(registry)
	nodes := make([]*node, count)
	for i := range nodes {
		name := c.Settings.NodeName
		if count > 1 {
			name = fmt.Sprintf("%s-%d", name, i)
		}
		if nodes[i], err = newNode(ctx, c, name, server, registry, log); err != nil {
			return err
		}
	}
	if addr := cmp.Or(c.Metrics, c.Healthz); addr.IsValid() {
		listener, err := net.Listen("tcp", addr.String())
		if err != nil {
			return fmt.Errorf("--metrics-bind-address: %w", err)
		}
		site := httpd.NewServer(handler(nodes, registry, log), log)
		defer site.Close()
		go func() { _ = site.Serve(listener) }()
	}
	var running sync.WaitGroup
	for _, n := range nodes {
		running.Go(func() { _ = n.controller.Run(ctx) })
	}
	running.Wait()
	return nil
}

func newNode(
	ctx context.Context, c *config.Config, name string, server *rest.Config, registry prometheus.Registerer,
	log *slog.Logger,
) (*node, error) {
	client, err := kube.NewClient(server)
	if err != nil {
		return nil, err
	}
	log = log.With("node", name)
	registry = prometheus.WrapRegistererWith(prometheus.Labels{"node": name}, registry)
	n := &node{name: name, tracker: health.NewTracker(c.SyncPeriod)}
	recorder := kube.NewRecorder(ctx, client.EventSink(), name)
	recorder.Note("Starting", "a hollow sluice watches as this node")
	observer := metrics.NewMonitor(n.tracker, metrics.NewProxy(registry), recorder)
	settings := c.Settings
	settings.NodeName = name
	n.controller = controller.New(controller.Options{
		Source: source.NewAPIServer(client, name, log), Settings: settings, Observer: observer,
		SyncPeriod: c.SyncPeriod, Log: log,
		Planes: []controller.Plane{{Plane: new(admin.Catalog), Name: "memory"}},
	})
	n.health = observer.Handler(n.ready)
	return n, registry.Register(metrics.Controller(n.controller.Status))
}

func (n *node) ready() error {
	if !n.controller.Status().Ready {
		return fmt.Errorf("%s has not synced yet", n.name)
	}
	return nil
}

func (n *node) healthy() error {
	if !n.tracker.Report().Healthy {
		return fmt.Errorf("%s is behind with its changes", n.name)
	}
	return nil
}

func handler(nodes []*node, registry prometheus.Gatherer, log *slog.Logger) http.Handler {
	every := func(check func(*node) error) http.Handler {
		return health.Check(func() error {
			for _, n := range nodes {
				if err := check(n); err != nil {
					return err
				}
			}
			return nil
		})
	}
	mux := http.NewServeMux()
	mux.Handle("/metrics", metrics.Handler(registry, log))
	mux.Handle("/readyz", every((*node).ready))
	mux.Handle("/healthz", every((*node).healthy))
	mux.Handle("/livez", every((*node).healthy))
	for _, n := range nodes {
		mux.Handle("/nodes/"+n.name+"/", http.StripPrefix("/nodes/"+n.name, n.health))
	}
	return mux
}
