package report

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/sluice-proxy/sluice/internal/model"
)

// Services is the report of `sluice services`.
type Services struct {
	Ports []Port `json:"ports"`
	// Detailed gives each endpoint a line of its own in the text.
	Detailed bool `json:"-"`
}

// Port is one port of a Service in one family.
type Port struct {
	Service         string     `json:"service"`
	Port            string     `json:"port"`
	Protocol        string     `json:"protocol"`
	Family          string     `json:"family"`
	Lane            string     `json:"lane"`
	LaneReason      string     `json:"laneReason"`
	AffinitySeconds int        `json:"affinitySeconds"`
	InternalPolicy  string     `json:"internalTrafficPolicy"`
	ExternalPolicy  string     `json:"externalTrafficPolicy"`
	Balancing       Balancing  `json:"balancing"`
	Frontends       []Frontend `json:"frontends"`
	Endpoints       []Endpoint `json:"endpoints"`
}

// Frontend is where a port answers. A NodePort has the unspecified address.
type Frontend struct {
	Kind    string `json:"kind"`
	Address string `json:"address"`
}

// Endpoint is an endpoint of a port.
type Endpoint struct {
	Address string `json:"address"`
	Owner
	// Sets names the traffic policies whose new flows may go to it. Spare is for an endpoint that topology
	// hints do not prefer, which gets flows only while all the preferred ones fail.
	Sets []string `json:"sets"`
	// State is ready, terminating or unready. Only the daemon knows it.
	State  string `json:"state,omitempty"`
	Weight uint16 `json:"weight"`
	// OpenFlows counts only the flows that this node has sent to the endpoint.
	OpenFlows int `json:"openFlows"`
	// SlowStartSeconds is how long it has left to reach its full share.
	SlowStartSeconds float64 `json:"slowStartSeconds,omitempty"`
	Health
}

// Balancing is what a port asks for with its annotations.
type Balancing struct {
	Algorithm        string  `json:"algorithm"`
	SlowStartSeconds float64 `json:"slowStartSeconds,omitempty"`
	// Holds is true if a connection waits while there is no endpoint for it.
	Holds bool `json:"holds,omitempty"`
	// ProxyProtocol is v1, v2 or empty.
	ProxyProtocol string `json:"proxyProtocol,omitempty"`
}

func (b Balancing) String() string {
	parts := []string{b.Algorithm}
	if b.SlowStartSeconds > 0 {
		parts = append(parts, "slow start of "+secondsText(b.SlowStartSeconds))
	}
	if b.Holds {
		parts = append(parts, "holds connections while no endpoint accepts")
	}
	if b.ProxyProtocol != "" {
		parts = append(parts, "PROXY protocol "+b.ProxyProtocol)
	}
	return strings.Join(parts, ", ")
}

// OK implements Report.
func (*Services) OK() bool { return true }

// WriteText implements Report.
func (s *Services) WriteText(t *Table) {
	if s.Detailed {
		for i := range s.Ports {
			s.Ports[i].writeDetails(t)
		}
		return
	}
	t.Row("SERVICE", "PORT", "PROTOCOL", "FRONTENDS", "ENDPOINTS", "FAILING", "LANE")
	for i := range s.Ports {
		p := &s.Ports[i]
		var frontends, usable, failing []string
		for _, frontend := range p.Frontends {
			frontends = append(frontends, frontend.Address)
		}
		for _, endpoint := range p.Endpoints {
			if len(endpoint.Sets) > 0 && endpoint.Sets[0] != model.SpareSet.String() {
				usable = append(usable, endpoint.Label(endpoint.Address))
			}
			if endpoint.Describe() != "" {
				failing = append(failing, cmp.Or(endpoint.Pod, endpoint.Address))
			}
		}
		t.Row(p.Service, OrDash(p.Port), p.Protocol, Abridge(frontends, 2), Abridge(usable, 1), Abridge(failing, 2),
			p.Lane+" ("+p.LaneReason+")")
	}
}

func (p *Port) writeDetails(t *Table) {
	t.Row(fmt.Sprintf("%s port %s, %s over %s", p.Service, cmp.Or(p.Port, "(unnamed)"), p.Protocol, p.Family))
	t.Row("  Lane:", p.Lane+" ("+p.LaneReason+")")
	t.Row("  Traffic policy:", "internal "+p.InternalPolicy+", external "+p.ExternalPolicy)
	t.Row("  Balancing:", p.Balancing.String())
	if p.AffinitySeconds > 0 {
		t.Row("  Affinity:", fmt.Sprintf("ClientIP, %d s", p.AffinitySeconds))
	}
	for _, frontend := range p.Frontends {
		t.Row("  "+frontend.Kind+":", frontend.Address)
	}
	for _, endpoint := range p.Endpoints {
		t.Row("  Endpoint:", endpoint.Label(endpoint.Address), endpoint.condition(), fmt.Sprint("weight ", endpoint.Weight),
			fmt.Sprint(endpoint.OpenFlows, " open"), "used by: "+OrDash(strings.Join(endpoint.Sets, ", ")))
	}
}

func (e *Endpoint) condition() string {
	words := []string{OrDash(e.State)}
	if e.SlowStartSeconds > 0 && len(e.Sets) > 0 {
		words = append(words, "in slow start for "+secondsText(e.SlowStartSeconds))
	}
	if health := e.Describe(); health != "" {
		words = append(words, health)
	}
	return strings.Join(words, ", ")
}
