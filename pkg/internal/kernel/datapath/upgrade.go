package datapath

import (
	"errors"
	"net/netip"
	"sync"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/format1"
)

// findFormat1 comes before the maps are migrated, so that the Writer sees what it changes.
func (d *Datapath) findFormat1(pinDir string) error {
	old, err := format1.OpenStored(pinDir)
	if old == nil {
		return err
	}
	d.upgrades = true
	d.kernel.format1.Store(old)
	return old.CloseLane()
}

// adoptFormat1 has today's programs pass the flows of format 1 to their own.
func (d *Datapath) adoptFormat1() (err error) {
	old := d.kernel.format1.Load()
	if old != nil {
		err = old.Adopt(d.collection.Maps)
	} else {
		old, err = format1.OpenAdopted(d.collection.Maps)
		d.kernel.format1.Store(old)
	}
	if err == nil && old != nil {
		err = d.shieldFormat1(old)
	}
	if err != nil {
		return err
	}
	return d.editSettings(func(s *bpf.CSettings) { s.HasFormat1 = old != nil })
}

// shieldFormat1 keeps the nftables table from translating flows of format 1. The packets of the node's
// own clients, and those for the old relay, pass netfilter with the frontend's address. They may have no
// conntrack entry: the node may have had no use for conntrack, or the entry may be about to expire.
func (d *Datapath) shieldFormat1(old *format1.Table) error {
	var errs []error
	err := old.Each(func(flow *format1.Flow, _ uint8) {
		outer := &flow.Legs[format1.OuterLeg]
		if carriers[flow.Carrier] == InGo || d.isNodeAddress(outer.Src) {
			client, frontend := tupleEnds(outer)
			errs = append(errs, d.kernel.conntrack.KeepUntranslated(model.Protocol(outer.Protocol), client, frontend))
		}
	})
	if lost := errors.Join(errs...); lost != nil {
		d.log.Warn("some flows of format 1 may be lost", "error", lost)
	}
	return err
}

// Upgrades reports whether the node's last daemon used format 1.
func (d *Datapath) Upgrades() bool { return d.upgrades }

// HasFormat1 reports whether flows of format 1 remain, and need that release's link and routing rules.
func (d *Datapath) HasFormat1() bool { return d.kernel.format1.Load() != nil }

// takeOverFormat1 follows the end of the old daemon. Only a relay can serve a localhost
// NodePort, so those UDP flows move to today's table.
func (d *Datapath) takeOverFormat1() error {
	old := d.kernel.format1.Load()
	if old == nil {
		return nil
	}
	var moving []format1.Flow
	err := old.Each(func(flow *format1.Flow, _ uint8) {
		outer := &flow.Legs[format1.OuterLeg]
		if model.Protocol(outer.Protocol) == model.UDP && fromAddress(outer.Dst).IsLoopback() {
			moving = append(moving, *flow)
		}
	})
	for i := range moving {
		d.kernel.inherited.put(&moving[i])
		err = errors.Join(err, old.Remove(&moving[i]))
	}
	return errors.Join(err, old.StandBy())
}

// sweepFormat1 lets the old programs go once their table is empty.
func (d *Datapath) sweepFormat1() error {
	old := d.kernel.format1.Load()
	if old == nil {
		return nil
	}
	remain, err := old.Sweep(func(middle *bpf.CTuple) error { return d.kernel.conntrack.Loosen(tupleEnds(middle)) })
	// The entries of the flows that have ended must not keep their clients from being translated.
	defer d.reviewUDP()
	if remain || err != nil {
		return errors.Join(err, d.shieldFormat1(old))
	}
	if err := d.editSettings(func(s *bpf.CSettings) { s.HasFormat1 = false }); err != nil {
		return err
	}
	if err := format1.Forget(d.collection.Maps); err != nil {
		return err
	}
	// The relay may be in a call on the table, so the garbage collector closes it.
	d.kernel.format1.Store(nil)
	d.log.Info("the last flow of format 1 has ended")
	return nil
}

// inheritedFlows holds the tuples on which localhost UDP flows of format 1 spoke to their
// endpoints, until each client sends again.
type inheritedFlows struct {
	mu    sync.Mutex
	dials map[bpf.CTuple]bpf.CTuple
}

func (i *inheritedFlows) put(flow *format1.Flow) {
	dial := flow.Legs[format1.WireLeg]
	if dial.Dport == 0 {
		dial = flow.Legs[format1.MiddleLeg]
	}
	if dial.Dport == 0 {
		return
	}
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.dials == nil {
		i.dials = map[bpf.CTuple]bpf.CTuple{}
	}
	client, frontend := tupleEnds(&flow.Legs[format1.OuterLeg])
	i.dials[toTuple(model.UDP, client, frontend)] = dial
}

func (i *inheritedFlows) take(client, frontend netip.AddrPort) (source, endpoint netip.AddrPort, found bool) {
	i.mu.Lock()
	defer i.mu.Unlock()
	key := toTuple(model.UDP, client, frontend)
	dial, found := i.dials[key]
	delete(i.dials, key)
	source, endpoint = tupleEnds(&dial)
	return source, endpoint, found
}

// Format1Flows describes the flows that the old programs still carry.
func (r *Reader) Format1Flows() ([]Flow, error) {
	old, err := format1.OpenAdopted(r.maps)
	if old == nil {
		return nil, err
	}
	defer old.Close()
	var flows []Flow
	now := kernelTime()
	err = old.Each(func(flow *format1.Flow, state uint8) {
		client, endpoint := &flow.Sides[clientSide], &flow.Sides[endpointSide]
		f := Flow{
			Protocol: model.Protocol(flow.Legs[format1.OuterLeg].Protocol), Service: r.serviceName(flow.PortID),
			Carrier: carriers[flow.Carrier], State: flowStates[state],
			Age: elapsed(flow.Created, now), Idle: elapsed(max(client.Seen, endpoint.Seen), now),
			BytesOut: client.Bytes, BytesIn: endpoint.Bytes,
		}
		f.Client, f.Frontend = tupleEnds(&flow.Legs[format1.OuterLeg])
		for _, leg := range flow.Legs[format1.MiddleLeg:] {
			if leg.Dport != 0 {
				f.Source, f.Endpoint = tupleEnds(&leg)
			}
		}
		flows = append(flows, f)
	})
	return flows, err
}
