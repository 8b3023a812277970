package inspect

import (
	"context"
	"fmt"

	"github.com/sluice-proxy/sluice/pkg/internal/ops/admin"
)

// LostFlows is the report of `sluice flows --lost`.
type LostFlows struct {
	// Total counts all that were lost, also those that are not listed.
	Total int        `json:"total"`
	Flows []LostFlow `json:"flows"`
}

// LostFlow is a flow that the daemon could not carry over when it started.
type LostFlow struct {
	Service  string `json:"service"`
	Protocol string `json:"protocol"`
	Client   string `json:"client"`
	Frontend string `json:"frontend"`
	Endpoint string `json:"endpoint"`
}

// LostFlows reports those that the filter selects. Only the daemon knows them.
func (n *Node) LostFlows(ctx context.Context, filter Filter) (*LostFlows, error) {
	if n.daemon == nil {
		return nil, n.silence
	}
	ctx, cancel := context.WithTimeout(ctx, daemonPatience)
	defer cancel()
	lost, err := admin.FetchLostFlows(ctx, n.stateDir)
	report := &LostFlows{Total: n.daemon.Lost["flows"], Flows: []LostFlow{}}
	for _, f := range lost {
		if filter.admits(f.Service, f.Protocol, f.Client, f.Frontend, f.Endpoint) {
			report.Flows = append(report.Flows, LostFlow{
				Service: f.Service, Protocol: f.Protocol.String(),
				Client: addrText(f.Client), Frontend: addrText(f.Frontend), Endpoint: addrText(f.Endpoint),
			})
		}
	}
	return report, err
}

// OK implements Report.
func (*LostFlows) OK() bool { return true }

// WriteText implements Report.
func (r *LostFlows) WriteText(t *Table) {
	t.Row("SERVICE", "PROTOCOL", "CLIENT", "FRONTEND", "ENDPOINT")
	for _, f := range r.Flows {
		t.Row(orDash(f.Service), f.Protocol, orDash(f.Client), orDash(f.Frontend), orDash(f.Endpoint))
	}
	if r.Total > len(r.Flows) {
		t.Row(fmt.Sprintf("(%d lost in all)", r.Total))
	}
}
