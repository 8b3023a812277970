package daemon

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/http/pprof"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"

	"github.com/sluice-proxy/sluice/pkg/internal/app/takeover"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/health"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/httpd"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/metrics"
)

// lastAnswers is how long the process waits at exit for the HTTP requests that it has already accepted.
const lastAnswers = 2 * time.Second

// sites are the daemon's HTTP servers on the node's addresses.
type sites struct {
	pool     *httpd.Pool
	own      map[netip.AddrPort]httpd.Site
	hardFail bool

	mu sync.Mutex
	// The servers listen only while opened is true and standingBy is false, since kube-proxy needs the same ports.
	opened, standingBy bool
}

func newSites(d *daemon, healthz http.Handler, registry prometheus.Gatherer) *sites {
	s := &sites{own: map[netip.AddrPort]httpd.Site{}, hardFail: d.config.BindHardFail}
	s.pool = httpd.NewPool(d.log, func(fault httpd.Fault) { d.recorder.Warn("FailedToListen", fault.Error()) })
	if addr := d.config.Healthz; addr.IsValid() {
		s.own[addr] = httpd.Site{Name: "health", Handler: healthz}
	}
	if addr := d.config.Metrics; addr.IsValid() {
		s.own[addr] = httpd.Site{Name: "metrics", Handler: d.metricsHandler(registry)}
	}
	s.pool.Set(s.own)
	return s
}

func (d *daemon) metricsHandler(registry prometheus.Gatherer) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("/metrics", metrics.Handler(registry, d.log))
	healthz, slis := metrics.SLIs(d.started, d.log)
	mux.Handle("/healthz", healthz)
	mux.Handle("/metrics/slis", slis)
	mux.Handle("/flagz", health.Flagz(d.config.Flags))
	paths := []string{"/configz", "/flagz", "/healthz", "/metrics", "/metrics/slis", "/proxyMode"}
	mux.Handle("/statusz", health.Statusz(d.started, paths))
	mux.HandleFunc("/proxyMode", func(w http.ResponseWriter, _ *http.Request) { health.WriteText(w, "sluice") })
	mux.HandleFunc("/configz", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(map[string]*kubeproxy.KubeProxyConfiguration{kubeproxy.GroupName: d.config.Document})
	})
	if d.config.Profiling {
		mux.HandleFunc("/debug/pprof/", pprof.Index)
		mux.HandleFunc("/debug/pprof/profile", pprof.Profile)
		mux.HandleFunc("/debug/pprof/symbol", pprof.Symbol)
		mux.HandleFunc("/debug/pprof/trace", pprof.Trace)
	}
	return mux
}

func (s *sites) setNodePorts(nodePorts map[netip.AddrPort]httpd.Site) {
	all := maps.Clone(s.own)
	for addr, site := range nodePorts {
		if _, taken := all[addr]; !taken {
			all[addr] = site
		}
	}
	s.pool.Set(all)
}

func (s *sites) open(inherited takeover.Listeners) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.opened = true
	if s.standingBy {
		inherited.Close()
		return nil
	}
	listeners := httpd.Listeners{}
	for name, listener := range inherited {
		if addr, err := netip.ParseAddrPort(name); err == nil {
			listeners[addr] = listener
		} else {
			_ = listener.Close()
		}
	}
	s.pool.Open(listeners)
	for _, fault := range s.pool.Faults() {
		if s.hardFail && (fault.Site == "health" || fault.Site == "metrics") {
			return fault
		}
	}
	return nil
}

func (s *sites) standBy(standingBy bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.standingBy = standingBy
	if standingBy {
		s.pool.Close()
	} else if s.opened {
		s.pool.Open(nil)
	}
}

func (s *sites) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.opened = false
	s.pool.Close()
}

func (s *sites) export() (takeover.Listeners, error) {
	listeners, err := s.pool.Export()
	named := takeover.Listeners{}
	for addr, listener := range listeners {
		named[addr.String()] = listener
	}
	return named, err
}

func (s *sites) faults() []error {
	var errs []error
	for _, fault := range s.pool.Faults() {
		errs = append(errs, fault)
	}
	return errs
}

// serveProbe answers `sluice probe` for this process alone. The node's ports
// cannot, since they pass from one daemon to the next.
func (d *daemon) serveProbe() (stop func(), err error) {
	path := d.config.ProbeSocket
	if path == "" {
		return func() {}, nil
	}
	if info, err := os.Lstat(path); err == nil && info.Mode().Type() == os.ModeSocket {
		_ = os.Remove(path) // if it stays, Listen says so
	}
	listener, err := net.Listen("unix", path)
	if err != nil {
		return nil, fmt.Errorf("--probe-socket: %w", err)
	}
	mux := http.NewServeMux()
	mux.Handle("/ready", health.Check(d.ready))
	mux.Handle("/live", health.Check(d.live))
	server := httpd.NewServer(mux, d.log)
	go func() {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			d.log.Error("the probe socket has failed", "error", err)
		}
	}()
	return func() { _ = server.Close() }, nil
}
