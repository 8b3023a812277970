package admin

import (
	"net/netip"
	"time"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/controller"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

// Phase is what a daemon is doing.
type Phase string

// The phases of a daemon that holds its node.
const (
	Starting   Phase = "starting"
	StandingBy Phase = "standing-by"
	Serving    Phase = "serving"
	// HandingOver lasts while a successor prepares.
	HandingOver Phase = "handing-over"
	Stopping    Phase = "stopping"
)

// Status is what only the daemon knows. Its JSON form is part of the output of
// sluice status, so fields may be added but not changed.
type Status struct {
	Version  string    `json:"version"`
	Node     string    `json:"node"`
	Instance string    `json:"instance,omitempty"`
	PID      int       `json:"pid"`
	Started  time.Time `json:"started"`
	Phase    Phase     `json:"phase"`
	// BPFFS lets the tools find the pins without being told.
	BPFFS string `json:"bpffs"`
	// Problems says, a line for each, why the daemon is not healthy or not
	// serving. Sync holds the faults of its source.
	Problems []string `json:"problems"`
	// Hook is "tcx" or "clsact", or empty while nothing is attached.
	Hook  string            `json:"hook"`
	Sync  controller.Status `json:"sync"`
	Relay Relay             `json:"relay"`
	DNS   DNS               `json:"dns"`
	// Lost counts, by map, the entries that this daemon could not copy from its predecessor's maps when it started.
	Lost map[string]int `json:"lostEntries,omitempty"`
}

// Relay says how full the Go data plane is.
type Relay struct {
	Handoff bool `json:"handoff"`
	TCP     Fill `json:"tcp"`
	UDP     Fill `json:"udp"`
	// SkippedEndpoints are set aside for now, because they keep failing.
	SkippedEndpoints int `json:"skippedEndpoints"`
	// Behind is true while work waits too long for the relay, so that new flows go direct.
	Behind bool `json:"behind"`
}

// Fill counts flows.
type Fill struct {
	Active   int `json:"active"`
	Capacity int `json:"capacity"`
}

// DNS holds the settings of DNS handling.
type DNS struct {
	Mode string `json:"mode"`
	// Suffixes are tried in order. NS stands for the client's namespace.
	Suffixes         []string `json:"suffixes"`
	DefaultNamespace string   `json:"defaultNamespace,omitempty"`
	Cache            bool     `json:"cache"`
	// Domain is the cluster domain in force.
	Domain      string               `json:"domain"`
	DomainState contract.DomainState `json:"domainState"`
	// Problem says why retries are off although the mode asks for them.
	Problem string `json:"problem,omitempty"`
}

// Endpoint is what the kernel's maps do not say about an endpoint.
type Endpoint struct {
	Port model.PortID `json:"port,string"`
	// Address is as netip.AddrPort prints it.
	Address     string `json:"address"`
	Ready       bool   `json:"ready"`
	Serving     bool   `json:"serving"`
	Terminating bool   `json:"terminating"`
	OnNode      bool   `json:"onNode"`
	report.Owner
}

// LostFlow is a flow whose record this daemon could not copy from its predecessor's flow table when it started.
type LostFlow struct {
	// Service is "namespace/name:port", or empty if it is gone.
	Service  string         `json:"service"`
	Protocol model.Protocol `json:"protocol"`
	Client   netip.AddrPort `json:"client"`
	Frontend netip.AddrPort `json:"frontend"`
	Endpoint netip.AddrPort `json:"endpoint"`
}
