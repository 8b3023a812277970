package daemon

import (
	"cmp"
	"errors"
	"os"
	"slices"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/admin"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/metrics"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/version"
)

func (d *daemon) lostFlows() []admin.LostFlow {
	flows := d.migration.Load().LostFlows
	lost := make([]admin.LostFlow, len(flows))
	for i := range lost {
		f := &flows[i]
		lost[i] = admin.LostFlow{
			Service: f.Service, Protocol: f.Protocol, Client: f.Client, Frontend: f.Frontend, Endpoint: f.Endpoint,
		}
	}
	return lost
}

// ready says why this daemon does not serve the node, or returns nil.
func (d *daemon) ready() error {
	return cmp.Or(d.life.read().ready(d.controller.Status().Ready), d.tableErr())
}

// tableErr says why the nftables table is not in place. No new flow is translated without it.
func (d *daemon) tableErr() error {
	if data := d.data.Load(); data != nil {
		return data.kernel.Err()
	}
	return nil
}

// nodeReady is the readiness that the node's health port reports. This daemon may answer a request after a takeover. It
// then reports ready on behalf of its successor, which took over only with a full state.
func (d *daemon) nodeReady() error {
	err := d.ready()
	if stage := d.life.read().stage; stage == released || stage == replaced {
		return nil
	}
	return err
}

// live fails when a restart could help.
func (d *daemon) live() error {
	now := d.life.read()
	if now.stage == replaced || d.tracker.Report().Healthy {
		return nil
	}
	return cmp.Or(now.outage, d.tableErr(), errors.New("a change has waited too long to reach the kernel"))
}

func (d *daemon) status() admin.Status {
	c, host := d.config, d.host.Status()
	status := admin.Status{
		Version: version.Get().Version, Node: c.Settings.NodeName, Instance: c.Instance, PID: os.Getpid(),
		Started: d.started,
		BPFFS:   c.BPFFS, Problems: []string{}, Hook: host.Hook, Sync: d.controller.Status(),
		Relay: admin.Relay{Handoff: c.Handoff},
		DNS:   d.dnsStatus(),
	}
	status.Phase, status.Lost = d.life.read().phase(), d.migration.Load().Lost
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

// meterServices returns a Meter for every Service, with zeros if it has had no traffic. A series must exist before its
// first increase, or Prometheus's rate() would miss that increase.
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

func (d *daemon) figures() metrics.Lifecycle {
	return metrics.Lifecycle{
		Phase: d.life.read().phase(), Host: d.host.Status(), TookOver: d.tookOver.Load(),
		FailedTakeovers: d.failedTakeovers.Load(),
	}
}
