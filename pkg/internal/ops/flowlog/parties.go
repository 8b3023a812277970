package flowlog

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/admin"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

// Owners returns one owner for each subject, and the zero value for any that it does not know. After an error it knows none.
type Owners func(context.Context, []admin.Subject) ([]report.Owner, error)

// Ends are the addresses of a flow.
type Ends struct {
	Service                    string
	Protocol                   model.Protocol
	Client, Frontend, Endpoint netip.AddrPort
	// At is when the client had its address, in Unix seconds. Zero means now.
	At int64
}

// NameParties describes the ends of each flow. It looks up all pod and node names in a single call to owners. It
// fails only if the filter needs the names, since otherwise a report can do without them.
func NameParties[F any](
	ctx context.Context, owners Owners, filter *report.Filter, flows []F, endsOf func(*F) Ends,
) ([]report.Parties, error) {
	if len(flows) == 0 {
		return nil, nil
	}
	var subjects []admin.Subject
	indexes := map[admin.Subject]int{}
	indexOf := func(subject admin.Subject) int {
		index, found := indexes[subject]
		if !found {
			index, indexes[subject], subjects = len(subjects), len(subjects), append(subjects, subject)
		}
		return index
	}
	parties, asked := make([]report.Parties, len(flows)), make([][2]int, len(flows))
	for i := range flows {
		ends := endsOf(&flows[i])
		parties[i] = report.Parties{
			Service: ends.Service, Protocol: ends.Protocol.String(),
			Client: AddrText(ends.Client), Frontend: AddrText(ends.Frontend), Endpoint: AddrText(ends.Endpoint),
		}
		asked[i] = [2]int{
			indexOf(admin.Subject{Addr: ends.Client.Addr(), At: ends.At}),
			indexOf(admin.Subject{Service: ends.Service, Addr: ends.Endpoint.Addr()}),
		}
	}
	found, err := owners(ctx, subjects)
	if filter.Pod == "" {
		err = nil
	}
	for i := range parties {
		client, endpoint := found[asked[i][0]], found[asked[i][1]]
		parties[i].ClientPod, parties[i].ClientNode = client.Pod, client.Node
		parties[i].EndpointPod, parties[i].EndpointNode = endpoint.Pod, endpoint.Node
	}
	return parties, err
}

// AddrText is empty for an address that is not valid.
func AddrText(addr netip.AddrPort) string {
	if !addr.IsValid() {
		return ""
	}
	return addr.String()
}

// Describe returns the events that the filter selects, before any sampling. It overwrites the slice events. It fails if
// the filter names a pod, and the names cannot be had.
func Describe(ctx context.Context, owners Owners, filter *report.Filter, events []datapath.Event) ([]report.Event, error) {
	events = slices.DeleteFunc(events, func(e datapath.Event) bool {
		return !filter.Admits(e.Service, e.Protocol.String(), e.Client, e.Frontend, e.Endpoint) ||
			!filter.AdmitsCarrier(string(e.Carrier))
	})
	parties, err := NameParties(ctx, owners, filter, events, func(e *datapath.Event) Ends {
		return Ends{e.Service, e.Protocol, e.Client, e.Frontend, e.Endpoint, e.Time.Add(-e.Duration).Unix()}
	})
	var lines []report.Event
	for i := range events {
		e, kind := &events[i], "end"
		if e.Reason != "" {
			kind = "failure"
		}
		if filter.AdmitsNames(&parties[i]) {
			lines = append(lines, report.Event{
				Time: e.Time.UTC().Truncate(time.Millisecond), Event: kind, Parties: &parties[i], End: e.Ending,
				Carrier: string(e.Carrier),
				Reason:  string(e.Reason), Cause: string(e.Cause), BytesOut: e.BytesOut, BytesIn: e.BytesIn,
				DurationSeconds:  float64(e.Duration.Milliseconds()) / 1e3,
				HandshakeSeconds: float64(e.Handshake.Microseconds()) / 1e6,
			})
		}
	}
	return lines, err
}
