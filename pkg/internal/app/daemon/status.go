package daemon

import (
	"cmp"
	"errors"
	"os"
	"slices"
	"sync"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/admin"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/metrics"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/version"
)

// replaced is the phase of a daemon that no longer holds its node.
const replaced admin.Phase = "replaced"

// state is what the daemon says of itself. It is safe for concurrent use.
type state struct {
	mu        sync.Mutex
	phase     admin.Phase
	standby   string
	outage    error
	migration datapath.Report
}

func (s *state) setPhase(phase admin.Phase) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.phase = phase
}

func (s *state) setStandbyReason(reason string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.standby = reason
}

func (s *state) swapOutage(outage error) (before error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	before, s.outage = s.outage, outage
	return before
}

func (s *state) outageErr() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.outage
}

func (s *state) setMigration(report datapath.Report) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.migration = report
}

func (s *state) lostFlows() []admin.LostFlow {
	s.mu.Lock()
	defer s.mu.Unlock()
	lost := make([]admin.LostFlow, len(s.migration.LostFlows))
	for i := range lost {
		f := &s.migration.LostFlows[i]
		lost[i] = admin.LostFlow{Service: f.Service, Protocol: f.Protocol, Client: f.Client, Frontend: f.Frontend, Endpoint: f.Endpoint}
	}
	return lost
}

func (s *state) standbyReason() string {
	_, reason, _ := s.read()
	return reason
}

func (s *state) read() (phase admin.Phase, standby string, lost map[string]int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.phase == admin.Serving && s.standby != "" {
		return admin.StandingBy, s.standby, s.migration.Lost
	}
	return s.phase, s.standby, s.migration.Lost
}

// ready says why this daemon does not serve the node, or returns nil.
func (d *daemon) ready() error {
	switch phase, standby, _ := d.state.read(); {
	case phase == admin.StandingBy:
		return errors.New(standby)
	case phase == admin.Starting, !d.controller.Status().Ready:
		return errors.New("the first full state is not in the kernel yet")
	case phase == admin.Serving, phase == admin.HandingOver:
		return cmp.Or(d.state.outageErr(), d.tableErr())
	default:
		return errors.New("the daemon is " + string(phase))
	}
}

// tableErr says why the nftables table is not in place. No new flow is translated without it.
func (d *daemon) tableErr() error {
	if data := d.data.Load(); data != nil {
		return data.kernel.Err()
	}
	return nil
}

// nodeReady is ready for the node's own port. A request that this daemon accepted
// may end after a takeover, and a successor always has a full state.
func (d *daemon) nodeReady() error {
	if err := d.ready(); !d.handedOver.Load() {
		return err
	}
	return nil
}

// live fails when a restart could help.
func (d *daemon) live() error {
	if phase, _, _ := d.state.read(); phase == replaced || d.tracker.Report().Healthy {
		return nil
	}
	return cmp.Or(d.state.outageErr(), errors.New("a change has waited too long to reach the kernel"))
}

func (d *daemon) status() admin.Status {
	c, host := d.config, d.host.Status()
	status := admin.Status{
		Version: version.Get().Version, Node: c.Settings.NodeName, Instance: c.Instance, PID: os.Getpid(), Started: d.started,
		BPFFS: c.BPFFS, Problems: []string{}, Hook: host.Hook, Sync: d.controller.Status(), Relay: admin.Relay{Handoff: c.Handoff},
		DNS: d.dnsStatus(),
	}
	status.Phase, _, status.Lost = d.state.read()
	for _, problem := range append([]error{d.ready(), d.live(), host.Err}, d.sites.faults()...) {
		if problem != nil && !slices.Contains(status.Problems, problem.Error()) {
			status.Problems = append(status.Problems, problem.Error())
		}
	}
	if data := d.data.Load(); data != nil {
		stats := data.relay.Stats()
		status.Relay.TCP = admin.Fill{Active: stats.TCP.Active, Capacity: stats.TCP.Capacity}
		status.Relay.UDP = admin.Fill{Active: stats.UDP.Active, Capacity: stats.UDP.Capacity}
		status.Relay.SkippedEndpoints = stats.Skipped
		status.Relay.Behind = stats.Behind
	}
	return status
}

func (d *daemon) traffic() (metrics.Traffic, bool) {
	data := d.data.Load()
	if data == nil {
		return metrics.Traffic{}, false
	}
	kernel, err := data.kernel.Stats()
	traffic := metrics.Traffic{Kernel: kernel, Relay: data.relay.Stats(), LostEvents: d.lostEvents.Load()}
	if d.config.MetricsPerService && err == nil {
		traffic.Services, err = d.meterServices(data.kernel)
	}
	d.localhost.addTo(&traffic.Relay)
	return traffic, err == nil
}

// meterServices has figures for every Service, so that a rate sees its first flow too.
func (d *daemon) meterServices(kernel *datapath.Datapath) (map[model.ServiceName]*datapath.Meter, error) {
	ports, err := kernel.Meters()
	services := map[model.ServiceName]*datapath.Meter{}
	for _, service := range d.catalog.Find("") {
		sum := new(datapath.Meter)
		for i := range service.Ports {
			if meter := ports[service.Ports[i].Key.ID()]; meter != nil {
				sum.Add(meter)
			}
		}
		services[service.Name] = sum
	}
	return services, err
}

func (d *daemon) lifecycle() metrics.Lifecycle {
	phase, _, _ := d.state.read()
	return metrics.Lifecycle{Phase: phase, Host: d.host.Status(), TookOver: d.tookOver.Load(), FailedTakeovers: d.failedTakeovers.Load()}
}
