package datapath

import (
	"net/netip"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/nftables"
)

// The nftables table is derived from the eBPF maps, which a successor inherits, and is written after them. The
// exception is a new endpoint or frontend: it goes into the table first, since eBPF may tag a packet for it at once.

// touched lists the map entries that have changed since the nftables table was last brought up to date.
type touched struct {
	ports     map[uint64]bool
	frontends map[bpf.CFrontendKey]bool
}

func newTouched() touched {
	return touched{ports: map[uint64]bool{}, frontends: map[bpf.CFrontendKey]bool{}}
}

// reloadTable rebuilds the in-memory nftables table from the maps. The next commit replaces the kernel's table with it.
func (w *Writer) reloadTable() error {
	w.table.Reset()
	w.numbers = newNumbers()
	// A flow may still carry the number of an endpoint that has gone, so that number must not be handed out next.
	w.numbers.last = w.settings.entries[0].LastNumber
	for _, member := range w.members.entries {
		w.numbers.used[member.Number] = true
	}
	for key, member := range w.members.entries {
		// Format 1 had no numbers.
		if member.Number == 0 {
			member.Number = w.numbers.next()
			if err := w.members.write(key, member); err != nil {
				return err
			}
		}
		w.table.SetEndpoint(member.Number, fromEndpoint(key.Endpoint), !member.Elsewhere)
	}
	w.touchAll()
	return nil
}

func (w *Writer) touchAll() {
	for id := range w.services.entries {
		w.touched.ports[id] = true
	}
	for key := range w.frontends.entries {
		w.touched.frontends[key] = true
	}
}

func (w *Writer) touchLoadBalancers() {
	for key, frontend := range w.frontends.entries {
		if model.FrontendKind(frontend.Kind) == model.LoadBalancer {
			w.touched.frontends[key] = true
		}
	}
}

// announce gives the table the endpoints and frontends that the Service is about to gain.
func (w *Writer) announce(service *model.Service) {
	for i := range service.Ports {
		port := &service.Ports[i]
		id := port.Key.ID()
		for _, endpoint := range port.Endpoints {
			key := memberKey(id, endpoint)
			if _, known := w.members.entries[key]; !known {
				w.numbers.reserved[key] = w.numbers.next()
				w.table.SetEndpoint(w.numbers.reserved[key], endpoint.Addr, !endpoint.Elsewhere)
			}
		}
		for _, frontend := range port.Frontends {
			key := frontendKey(port.Key.Protocol, frontend.Addr)
			if _, known := w.frontends.entries[key]; !known {
				w.touched.frontends[key] = true
				// The ranges are not in the maps yet, so they admit no one.
				w.setTableFrontend(key, frontend.Kind, id, &bpf.CService{
					InternalLocal: port.InternalLocal, ExternalLocal: port.ExternalLocal,
					HasSourceRanges: len(port.SourceRanges) > 0,
				})
			}
		}
	}
}

// commitTable makes the table follow the maps.
func (w *Writer) commitTable() error {
	w.followMaps()
	return w.table.Commit()
}

func (w *Writer) followMaps() {
	for id := range w.touched.ports {
		w.followPort(id)
	}
	for key := range w.touched.frontends {
		if frontend, present := w.frontends.entries[key]; present {
			service := w.services.entries[frontend.PortId]
			kind := model.FrontendKind(frontend.Kind)
			w.setTableFrontend(key, kind, model.PortID(frontend.PortId), &service)
		} else {
			w.table.DeleteFrontend(frontendEnds(key))
		}
	}
	w.touched = newTouched()
}

func frontendEnds(key bpf.CFrontendKey) (model.Protocol, netip.AddrPort) {
	return model.Protocol(key.Protocol), netip.AddrPortFrom(fromAddress(key.Address), key.Port)
}

func (w *Writer) setTableFrontend(key bpf.CFrontendKey, kind model.FrontendKind, id model.PortID, service *bpf.CService) {
	protocol, addr := frontendEnds(key)
	if bpf.CAddressFlag(w.addresses.entries[key.Address])&bpf.CAddressFlagADDRESS_CACHE != 0 {
		w.table.DeleteFrontend(protocol, addr)
		return
	}
	// The table picks endpoints only for clients inside the cluster, to which externalTrafficPolicy: Local does not
	// apply.
	pool := nftables.PoolID{Port: id, Set: model.ClusterSet}
	if kind == model.ClusterIP && service.InternalLocal {
		pool.Set = model.LocalSet
	}
	// tc egress checks source ranges only after the table's DNAT, and cannot trace SCTP, IPsec or another conntrack
	// zone back to the frontend. So a node that the ranges exclude gets no DNAT at all.
	if kind == model.LoadBalancer && service.HasSourceRanges && !w.admitsNode(id, model.FamilyOf(addr.Addr())) {
		pool = nftables.PoolID{}
	}
	w.table.SetFrontend(protocol, addr, nftables.Frontend{Kind: kind, ExternalLocal: service.ExternalLocal, Pool: pool})
}

// dropRetiredNumbers deletes from the table the numbers that no packet can carry any more.
func (w *Writer) dropRetiredNumbers() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, number := range w.numbers.expire() {
		w.table.DeleteEndpoint(number)
	}
	return w.commitTable()
}

// writeTableNode gives the nftables table the masquerade settings and the addresses that serve NodePorts.
func (w *Writer) writeTableNode() {
	node := nftables.Node{MasqueradeAll: w.node.MasqueradeAll, Pods: w.node.Pods}
	for address, flags := range w.nodeFlags {
		if addr := fromAddress(address); flags&bpf.CAddressFlagADDRESS_NODE_PORTS != 0 && !addr.IsLoopback() {
			node.NodePortAddresses = append(node.NodePortAddresses, addr)
		}
	}
	w.table.SetNode(node)
}
