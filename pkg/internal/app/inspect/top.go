package inspect

import (
	"cmp"
	"context"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/admin"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

// Top calls show at the end of each interval, with the load on the Services that the selector names, until show returns
// false or ctx ends.
func (n *Node) Top(ctx context.Context, selector string, interval time.Duration, show func(*report.Top) bool) error {
	if n.kernel == nil {
		return errNotSynced
	}
	tail, err := datapath.OpenTail(n.pinDir, false)
	if err != nil {
		return err
	}
	defer func() { _ = tail.Close() }()
	w := window{tail: tail, selector: selector}
	if w.after, err = tail.Meters(); err != nil {
		return err
	}
	for {
		if err := w.watch(ctx, interval); err != nil || ctx.Err() != nil {
			return err
		}
		top := w.summarize()
		n.nameSuspects(ctx, top)
		if !show(top) {
			return nil
		}
	}
}

// window holds what has happened in one interval.
type window struct {
	tail          *datapath.Tail
	selector      string
	length        time.Duration
	before, after map[model.PortID]*datapath.Meter
	failing       map[model.PortID]map[netip.AddrPort]datapath.Health
	// blamed holds the failed dials of the interval, by Service and then by endpoint.
	blamed map[string]map[netip.AddrPort]report.Suspect
}

func (w *window) watch(ctx context.Context, interval time.Duration) (err error) {
	began := time.Now()
	w.before, w.blamed = w.after, map[string]map[netip.AddrPort]report.Suspect{}
	for ctx.Err() == nil && time.Since(began) < interval {
		time.Sleep(datapath.TailInterval)
		failures, _, err := w.tail.Next(false)
		if err != nil {
			return err
		}
		for i := range failures {
			w.blame(&failures[i])
		}
	}
	w.after, err = w.tail.Meters()
	w.length = time.Since(began)
	if err == nil {
		w.failing, err = w.tail.Failing()
	}
	return err
}

func (w *window) blame(failure *datapath.Event) {
	// A SYN that this node's firewall dropped says nothing of the endpoint.
	if failure.Cause == "" || failure.Cause == contract.CauseBlocked || !failure.Endpoint.IsValid() {
		return
	}
	service, _, _ := strings.Cut(failure.Service, ":")
	if w.blamed[service] == nil {
		w.blamed[service] = map[netip.AddrPort]report.Suspect{}
	}
	count := w.blamed[service][failure.Endpoint].FailedDials + 1
	w.blamed[service][failure.Endpoint] = report.Suspect{
		Address: failure.Endpoint.String(), FailedDials: count, Cause: string(failure.Cause),
	}
}

func (w *window) summarize() *report.Top {
	top := &report.Top{Services: []report.Load{}}
	for _, bound := range datapath.HandshakeBounds() {
		top.HandshakeBounds = append(top.HandshakeBounds, bound.Seconds())
	}
	for port, after := range w.after {
		load := loadBetween(cmp.Or(w.before[port], new(datapath.Meter)), after, w.length)
		if load.Flows+load.Failures+load.FailedDials == 0 {
			continue
		}
		load.Service, _, _ = strings.Cut(w.tail.ServiceName(port), ":")
		if load.Service == "" || !report.Selects(w.selector, load.Service) {
			continue
		}
		if slowest, took := w.tail.Slowest(port); took > 0 {
			load.Suspects = []report.Suspect{{Address: slowest.String(), HandshakeSeconds: took.Seconds()}}
		}
		// A failing endpoint that clients avoid gets no dials, and so has no failures in the interval. It must still be
		// listed as a suspect.
		for addr, health := range w.failing[port] {
			load.Suspects = append(load.Suspects, report.Suspect{Address: addr.String(), Cause: string(health.Cause)})
		}
		load.Suspects = slices.AppendSeq(load.Suspects, maps.Values(w.blamed[load.Service]))
		delete(w.blamed, load.Service)
		top.Add(load)
	}
	top.Rank()
	return top
}

func loadBetween(before, after *datapath.Meter, length time.Duration) report.Load {
	// A meter starts again when its Service has been deleted and made anew.
	growth := func(before, after uint64) uint64 { return after - min(before, after) }
	rate := func(before, after uint64) float64 { return float64(growth(before, after)) / length.Seconds() }
	load := report.Load{
		Flows:    rate(before.Flows, after.Flows),
		Failures: rate(before.FailedFlows+before.Refusals+before.Drops, after.FailedFlows+after.Refusals+after.Drops),
	}
	for cause, count := range after.FailedDials {
		load.FailedDials += rate(before.FailedDials[cause], count)
	}
	for i, count := range after.Handshakes {
		load.Handshakes = append(load.Handshakes, growth(before.Handshakes[i], count))
	}
	return load
}

func (n *Node) nameSuspects(ctx context.Context, top *report.Top) {
	var subjects []admin.Subject
	var suspects []*report.Suspect
	for i := range top.Services {
		load := &top.Services[i]
		for j := range load.Suspects {
			subjects = append(subjects, admin.Subject{
				Service: load.Service, Addr: netip.MustParseAddrPort(load.Suspects[j].Address).Addr(),
			})
			suspects = append(suspects, &load.Suspects[j])
		}
	}
	owners, _ := n.owners(ctx, subjects) // The addresses say enough.
	for i, owner := range owners {
		suspects[i].Owner = owner
	}
}
