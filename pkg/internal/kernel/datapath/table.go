package datapath

import (
	"math/rand/v2"
	"net/netip"
	"slices"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/nftables"
)

// The nftables table follows the eBPF maps, which a successor inherits. There is one exception:
// a new endpoint or frontend goes into the table first, since eBPF may tag a packet for it at once.

// touched lists what has changed in the maps since the table last followed them.
type touched struct {
	ports     map[uint64]bool
	frontends map[bpf.CFrontendKey]bool
}

func newTouched() touched {
	return touched{ports: map[uint64]bool{}, frontends: map[bpf.CFrontendKey]bool{}}
}

// reloadTable fills the table from the maps. The next commit replaces the kernel's.
func (w *Writer) reloadTable() error {
	w.table.Reset()
	w.numbers = newNumbers()
	for _, member := range w.members.entries {
		w.numbers.keep(member.Number)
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
				w.setTableFrontend(key, frontend.Kind, id, port.InternalLocal, port.ExternalLocal)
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
			w.setTableFrontend(key, kind, model.PortID(frontend.PortId), service.InternalLocal, service.ExternalLocal)
		} else {
			w.table.DeleteFrontend(frontendEnds(key))
		}
	}
	w.touched = newTouched()
}

func frontendEnds(key bpf.CFrontendKey) (model.Protocol, netip.AddrPort) {
	return model.Protocol(key.Protocol), netip.AddrPortFrom(fromAddress(key.Address), key.Port)
}

func (w *Writer) setTableFrontend(key bpf.CFrontendKey, kind model.FrontendKind, id model.PortID, internalLocal, externalLocal bool) {
	protocol, addr := frontendEnds(key)
	if bpf.CAddressFlag(w.addresses.entries[key.Address])&bpf.CAddressFlagADDRESS_CACHE != 0 {
		w.table.DeleteFrontend(protocol, addr)
		return
	}
	// The table draws only for clients inside the cluster, whom an external policy does not confine.
	pool := nftables.PoolID{Port: id, Set: model.ClusterSet}
	if kind == model.ClusterIP && internalLocal {
		pool.Set = model.LocalSet
	}
	w.table.SetFrontend(protocol, addr, nftables.Frontend{Kind: kind, ExternalLocal: externalLocal, Pool: pool})
}

func (w *Writer) followPort(id uint64) {
	service, present := w.services.entries[id]
	refuse := present && service.SetSize == [2]uint32{}
	for _, set := range [...]model.Set{model.ClusterSet, model.LocalSet} {
		pool := nftables.PoolID{Port: model.PortID(id), Set: set}
		switch {
		case !present || set == model.LocalSet && !service.InternalLocal:
			w.table.DeletePool(pool)
		case service.NodePin[set] != 0:
			w.table.SetPool(pool, []uint32{service.NodePin[set]}, false)
		default:
			w.table.SetPool(pool, w.numbersOf(pool.Port, set, service.SetSize[set]), refuse)
		}
	}
}

// numbersOf lists the numbers of a set's endpoints, in the order of its choices.
func (w *Writer) numbersOf(id model.PortID, set model.Set, size uint32) []uint32 {
	numbers := make([]uint32, 0, size)
	for index := range size {
		key := bpf.CMemberKey{PortId: uint64(id), Endpoint: w.choices.entries[choiceKey(id, set, index)]}
		if member, present := w.members.entries[key]; present {
			numbers = append(numbers, member.Number)
		}
	}
	return numbers
}

// chooseNodePin returns the endpoint that the node's own clients use under affinity. The table
// draws for them and keeps no pins, so its pool holds just that one for as long as it serves.
func (w *Writer) chooseNodePin(id model.PortID, set model.Set, size, present uint32) uint32 {
	numbers := w.numbersOf(id, set, size)
	if len(numbers) == 0 {
		return 0
	}
	if slices.Contains(numbers, present) {
		return present
	}
	// Format 1 pinned the node's clients like any other.
	for address := range w.nodeFlags {
		var pin bpf.CPin
		if w.maps[bpf.CMapPins].Lookup(&bpf.CPinKey{PortId: uint64(id), Client: address}, &pin) != nil {
			continue
		}
		pinned := w.members.entries[bpf.CMemberKey{PortId: uint64(id), Endpoint: pin.Endpoint}].Number
		if slices.Contains(numbers, pinned) && !fromAddress(address).IsLoopback() {
			return pinned
		}
	}
	return numbers[rand.IntN(len(numbers))]
}

// moveNodePin follows a client of the node that the relay has had to give another endpoint.
func (w *Writer) moveNodePin(target bpf.CTarget) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	service, set := w.services.entries[target.PortId], model.Set(target.Set)
	if service.NodePin[set] == 0 ||
		!slices.Contains(w.numbersOf(model.PortID(target.PortId), set, service.SetSize[set]), target.Number) {
		return nil
	}
	service.NodePin[set] = target.Number
	w.touched.ports[target.PortId] = true
	if err := w.services.write(target.PortId, service); err != nil {
		return err
	}
	return w.commitTable()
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

// writeTableNode needs both the node's settings and its addresses.
func (w *Writer) writeTableNode() {
	node := nftables.Node{MasqueradeAll: w.node.MasqueradeAll, Pods: w.node.Pods}
	for address, flags := range w.nodeFlags {
		if addr := fromAddress(address); flags&bpf.CAddressFlagADDRESS_NODE_PORTS != 0 && !addr.IsLoopback() {
			node.NodePortAddresses = append(node.NodePortAddresses, addr)
		}
	}
	w.table.SetNode(node)
}
