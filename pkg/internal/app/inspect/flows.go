package inspect

import (
	"context"
	"errors"
	"io"
	"slices"
	"time"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/admin"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/flowlog"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

// Flows reports the flows that the filter selects, oldest first.
func (n *Node) Flows(ctx context.Context, filter *report.Filter) (*report.Flows, error) {
	if err := n.canApply(filter); err != nil {
		return nil, err
	}
	flows, err := n.flowsOf(filter.Service)
	flows = slices.DeleteFunc(flows, func(f datapath.Flow) bool {
		return !filter.Admits(f.Service, f.Protocol.String(), f.Client, f.Frontend, f.Source, f.Endpoint) ||
			!filter.AdmitsCarrier(string(f.Carrier))
	})
	parties, namesErr := flowlog.NameParties(ctx, n.owners, filter, flows, func(f *datapath.Flow) flowlog.Ends {
		return flowlog.Ends{
			Service: f.Service, Protocol: f.Protocol, Client: f.Client, Frontend: f.Frontend, Endpoint: f.Endpoint,
		}
	})
	found := &report.Flows{Flows: make([]report.Flow, 0, len(flows))}
	for i := range flows {
		if f := &flows[i]; filter.AdmitsNames(&parties[i]) {
			found.Flows = append(found.Flows, report.Flow{
				Parties: parties[i], Source: flowlog.AddrText(f.Source), Carrier: string(f.Carrier), State: f.State,
				AgeSeconds: f.Age.Seconds(), IdleSeconds: f.Idle.Seconds(), BytesOut: f.BytesOut, BytesIn: f.BytesIn,
			})
		}
	}
	return found, errors.Join(err, namesErr)
}

// flowsOf takes "namespace/name", "namespace/", or nothing for all flows.
func (n *Node) flowsOf(selector string) ([]datapath.Flow, error) {
	return n.kernel.Flows(func(service string) bool { return report.Selects(selector, service) })
}

func (n *Node) canApply(filter *report.Filter) error {
	switch {
	case n.kernel == nil:
		return errNotSynced
	case filter.Pod != "" && n.daemon == nil:
		return n.errNoNames()
	}
	return nil
}

// Failures reports the latest failures that the filter selects, oldest first.
func (n *Node) Failures(ctx context.Context, filter *report.Filter) (*report.Failures, error) {
	if err := n.canApply(filter); err != nil {
		return nil, err
	}
	failures, err := n.kernel.Failures()
	found := &report.Failures{Failures: []report.Failure{}}
	events, namesErr := flowlog.Describe(ctx, n.owners, filter, failures)
	for _, e := range events {
		found.Failures = append(found.Failures, report.Failure{
			Parties: *e.Parties, Reason: e.Reason, Description: datapath.Reason(e.Reason).Describe(), Cause: e.Cause,
			AgeSeconds: max(time.Since(e.Time), 0).Seconds(),
		})
	}
	return found, errors.Join(err, namesErr)
}

// Follow writes a line of JSON for each flow that ends or fails, until ctx ends.
func (n *Node) Follow(ctx context.Context, filter *report.Filter, out io.Writer) error {
	if err := n.canApply(filter); err != nil {
		return err
	}
	follower := flowlog.Follower{PinDir: n.pinDir, Filter: filter, Owners: n.owners}
	return follower.Run(ctx, flowlog.NewSink(out))
}

// LostFlows reports those that the filter selects. Only the daemon knows them.
func (n *Node) LostFlows(ctx context.Context, filter *report.Filter) (*report.LostFlows, error) {
	if n.daemon == nil {
		return nil, n.silence
	}
	ctx, cancel := context.WithTimeout(ctx, daemonTimeout)
	defer cancel()
	lost, err := admin.FetchLostFlows(ctx, n.stateDir)
	found := &report.LostFlows{Total: n.daemon.Lost["flows"], Flows: []report.Parties{}}
	named, namesErr := flowlog.NameParties(ctx, n.owners, filter, lost, func(f *admin.LostFlow) flowlog.Ends {
		return flowlog.Ends{
			Service: f.Service, Protocol: f.Protocol, Client: f.Client, Frontend: f.Frontend, Endpoint: f.Endpoint,
		}
	})
	for i, parties := range named {
		if f := &lost[i]; filter.Admits(f.Service, f.Protocol.String(), f.Client, f.Frontend, f.Endpoint) &&
			filter.AdmitsNames(&parties) {
			found.Flows = append(found.Flows, parties)
		}
	}
	return found, errors.Join(err, namesErr)
}
