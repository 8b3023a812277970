package inspect

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostnet"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/admin"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

// Status is the report of `sluice status`.
type Status struct {
	Healthy  bool     `json:"healthy"`
	Problems []string `json:"problems"`
	// Daemon is null when none answers.
	Daemon    *admin.Status `json:"daemon"`
	RelayOpen bool          `json:"relayOpen"`
	Links     []string      `json:"links"`
	// Flows counts the flows that each carrier has taken since the maps were made.
	Flows map[datapath.Carrier]uint64 `json:"flows"`
	Maps  []MapFill                   `json:"maps"`
	// Warnings name the tables that are nearly full.
	Warnings []string `json:"warnings"`
}

// MapFill says how full a map is.
type MapFill struct {
	Name     string `json:"name"`
	Entries  int    `json:"entries"`
	Capacity int    `json:"capacity"`
}

// Status reports on the node as a whole.
func (n *Node) Status() (*Status, error) {
	s := &Status{Daemon: n.daemon, Problems: []string{}, Maps: []MapFill{}, Warnings: []string{}}
	if n.daemon == nil {
		s.Problems = append(s.Problems, n.silence.Error()+": the kernel serves the last known state, on the direct lane")
	} else {
		s.Problems = append(append(s.Problems, n.daemon.Problems...), n.daemon.Sync.SourceErrors...)
	}
	s.Healthy = len(s.Problems) == 0
	links, err := hostnet.AttachedLinks(n.pinDir)
	s.Links = append([]string{}, links...)
	if n.kernel == nil {
		return s, err
	}
	stats, statsErr := n.kernel.Stats()
	s.RelayOpen, s.Flows = n.kernel.RelayOpen(), stats.Flows
	for _, fill := range stats.Maps {
		s.Maps = append(s.Maps, MapFill(fill))
		if fill.NearlyFull() {
			s.Warnings = append(s.Warnings, fill.Warning())
		}
	}
	return s, errors.Join(err, statsErr)
}

// OK implements Report.
func (s *Status) OK() bool { return s.Healthy }

// WriteText implements Report.
func (s *Status) WriteText(t *report.Table) {
	t.Verdict(s.Healthy, s.Problems, s.Warnings)
	if s.Daemon != nil {
		writeDaemon(t, s.Daemon)
	}
	t.Row("Relay lane:", s.relayLane())
	t.Row("Links:", report.Abridge(s.Links, 12))
	t.Row("Flows so far:", fmt.Sprintf("%d relayed, of which %d handed off; %d direct", s.Flows[datapath.InGo],
		s.Flows[datapath.HandedOff], s.Flows[datapath.Direct]))
	for _, fill := range s.Maps {
		t.Row("Table "+fill.Name+":", fmt.Sprintf("%d of %d", fill.Entries, fill.Capacity))
	}
}

func (s *Status) relayLane() string {
	switch {
	case s.RelayOpen:
		return "open"
	case s.Daemon != nil && s.Daemon.Relay.Behind:
		return "closed, because work waits too long for the relay"
	}
	return "closed"
}

func writeDaemon(t *report.Table, d *admin.Status) {
	t.Row("Daemon:", fmt.Sprintf("%s node %s, version %s, pid %d, up %s, hook %s", d.Phase, d.Node, d.Version, d.PID,
		time.Since(d.Started).Round(time.Second), report.OrDash(d.Hook)))
	t.Row("Source:", d.Sync.Source)
	if !d.Sync.LastSync.IsZero() {
		t.Row("Last sync:", fmt.Sprintf("%s ago: %d Services, %d endpoints",
			time.Since(d.Sync.LastSync).Round(time.Second), d.Sync.Services, d.Sync.Endpoints))
	}
	for _, lane := range d.Sync.Lanes {
		if lane.Services > 0 {
			t.Row("Lane:", fmt.Sprintf("%s for %d Services (%s)", lane.Lane, lane.Services, lane.Reason))
		}
	}
	t.Row("In Go now:", fmt.Sprintf("%d of %d connections, %d of %d UDP flows; %d endpoints skipped",
		d.Relay.TCP.Active, d.Relay.TCP.Capacity, d.Relay.UDP.Active, d.Relay.UDP.Capacity, d.Relay.SkippedEndpoints))
	t.Row("DNS:", d.DNS.Mode+", with suffixes "+strings.Join(d.DNS.Suffixes, " "))
	t.Row("DNS cache:", map[bool]string{true: "on", false: "off"}[d.DNS.Cache])
	t.Row("Cluster domain:", fmt.Sprintf("%s (%s)", d.DNS.Domain, d.DNS.DomainState))
	if d.DNS.Problem != "" {
		t.Row("Warning:", d.DNS.Problem)
	}
	for _, port := range d.Sync.DNSPorts {
		handling := "handled"
		if !port.Active {
			handling = fmt.Sprintf("not handled, because its lane is direct (%s)", port.Reason)
		}
		t.Row("DNS port:", port.Port+" "+port.Protocol+": "+handling)
	}
	for _, grant := range d.Sync.MissingGrants {
		t.Row("Missing grant:", grant.Grant+": "+grant.Effect)
	}
	for _, warning := range d.Sync.Warnings {
		t.Row("Warning:", warning.Message)
	}
	if lost := d.Lost["flows"]; lost > 0 {
		t.Row("Warning:", fmt.Sprintf("%d flows were lost when this daemon started (see `sluice flows --lost`)", lost))
	}
}
