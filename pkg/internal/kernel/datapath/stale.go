package datapath

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"time"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

// A UDP client that keeps sending keeps its conntrack entry, and so its endpoint, for ever.
// Once the endpoint is gone, tc ingress expires that entry at the next datagram, ahead of netfilter. The node's own
// datagrams reach tc only after their DNAT, so the daemon deletes stale entries as well.

// reviewRest bounds the time that is spent on reading conntrack while Services keep changing.
const reviewRest = 100 * time.Millisecond

// reviewUDP asks for the UDP entries of conntrack to be compared with the Services soon.
func (w *Writer) reviewUDP() {
	select {
	case w.udpChanged <- struct{}{}:
	default:
	}
}

// followChanges does the work that Apply and the relay's dials leave to the background: it deletes stale UDP entries
// from conntrack, and moves the affinity of the node's own clients.
func (d *Datapath) followChanges(ctx context.Context) {
	for d.reviewUDP(); ; {
		select {
		case <-ctx.Done():
			return
		case target := <-d.kernel.nodeMoves:
			if err := d.moveNodePin(target); err != nil {
				d.log.Warn("cannot move the node's affinity to another endpoint", "error", err)
			}
		case <-d.udpChanged:
			started := time.Now()
			if err := d.deleteStaleUDP(); err != nil {
				d.log.Warn("cannot delete stale UDP entries from conntrack", "error", err)
				d.reviewUDP()
			}
			select {
			case <-ctx.Done():
			case <-time.After(reviewRest + time.Since(started)):
			}
		}
	}
}

func (d *Datapath) deleteStaleUDP() error {
	gone, serving := d.takeGoneUDP()
	if !serving {
		return nil
	}
	old := d.kernel.format1.Load()
	deleted, err := d.kernel.conntrack.DeleteUDP(func(client, frontend, endpoint netip.AddrPort) bool {
		return d.isStale(client.Addr(), frontend, endpoint, gone) &&
			(old == nil || !old.Has(toTuple(model.UDP, client, frontend)))
	})
	if err != nil {
		d.restoreGoneUDP(gone)
	}
	if deleted > 0 {
		d.log.Debug("deleted stale UDP entries from conntrack", "entries", deleted)
	}
	if old != nil {
		err = errors.Join(err, old.Dismiss(d.keepsFlows))
	}
	return err
}

// takeGoneUDP returns the UDP frontends that have been removed since the last call.
// serving is false while sluice stands by, when the conntrack entries are kube-proxy's and must be left alone.
func (w *Writer) takeGoneUDP() (gone map[bpf.CFrontendKey]bool, serving bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	gone, w.goneUDP = w.goneUDP, map[bpf.CFrontendKey]bool{}
	return gone, !w.settings.entries[0].StandingBy
}

// restoreGoneUDP keeps those frontends for the next try. Nothing else tells that their entries are stale.
func (w *Writer) restoreGoneUDP(gone map[bpf.CFrontendKey]bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	maps.Copy(w.goneUDP, gone)
}

// isStale reports whether an entry for the frontend leads anywhere but to one of its endpoints.
func (w *Writer) isStale(client netip.Addr, frontend, endpoint netip.AddrPort, gone map[bpf.CFrontendKey]bool) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	key := frontendKey(model.UDP, frontend)
	flags := w.nodeFlags[key.Address]
	// Neither a localhost NodePort nor a local DNS cache is translated.
	if frontend.Addr().IsLoopback() || flags&bpf.CAddressFlagADDRESS_CACHE != 0 {
		return false
	}
	entry, found := w.frontends.entries[key]
	if !found && !gone[key] && flags&bpf.CAddressFlagADDRESS_NODE_PORTS != 0 {
		key.Address = toAddress(model.FamilyOf(frontend.Addr()).Unspecified())
		entry, found = w.frontends.entries[key]
	}
	if !found {
		return gone[key] && endpoint != frontend
	}
	// If the endpoint is still listed but may not keep its flows, only the node's own clients lose their entries now.
	// For other clients eBPF expires the entry at their next datagram, so until then a late reply still reaches them.
	member, listed := w.members.entries[bpf.CMemberKey{PortId: entry.PortId, Endpoint: toEndpoint(endpoint)}]
	return !listed || w.isLocal(toAddress(client)) && !member.KeepsFlows
}

func (w *Writer) isLocal(address bpf.CAddress) bool {
	return bpf.CAddressFlag(w.addresses.entries[address])&bpf.CAddressFlagADDRESS_LOCAL != 0
}

func (w *Writer) isNodeAddress(address bpf.CAddress) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.isLocal(address)
}

func (w *Writer) keepsFlows(key bpf.CMemberKey) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.members.entries[key].KeepsFlows
}
