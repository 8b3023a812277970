package datapath

import (
	"math/rand/v2"
	"slices"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/nftables"
)

// No tc hook runs before OUTPUT, so the nftables table picks the endpoint for the node's own clients. It can only pick
// uniformly at random from a list, the pool. So weights, affinity and source-hash are approximated by what the pool
// holds.

func (w *Writer) followPort(id uint64) {
	service, present := w.services.entries[id]
	balancing := w.balancings.entries[id]
	// If the port holds connections, the table must not refuse a SYN. It passes untranslated, so that tc egress can
	// hold it.
	refuse := present && service.SetSize == [2]uint32{} && !balancing.Holds
	for _, set := range [...]model.Set{model.ClusterSet, model.LocalSet} {
		pool := nftables.PoolID{Port: model.PortID(id), Set: set}
		switch {
		// Only the relay can send a PROXY header, so the table must pick no endpoint for a port that needs one.
		case !present || set == model.LocalSet && !service.InternalLocal || balancing.ProxyVersion != 0:
			w.table.DeletePool(pool)
		case service.NodePin[set] != 0:
			w.table.SetPool(pool, []uint32{service.NodePin[set]}, false)
		default:
			w.table.SetPool(pool, byWeight(w.membersOf(pool.Port, set, service.SetSize[set])), refuse)
		}
	}
}

// membersOf lists a set's endpoints, in the order of its choices.
func (w *Writer) membersOf(id model.PortID, set model.Set, size uint32) []bpf.CMember {
	members := make([]bpf.CMember, 0, size)
	for index := range size {
		key := bpf.CMemberKey{PortId: uint64(id), Endpoint: w.choices.entries[choiceKey(id, set, index)]}
		if member, present := w.members.entries[key]; present {
			members = append(members, member)
		}
	}
	return members
}

func (w *Writer) numbersOf(id model.PortID, set model.Set, size uint32) []uint32 {
	numbers := make([]uint32, 0, size)
	for _, member := range w.membersOf(id, set, size) {
		numbers = append(numbers, member.Number)
	}
	return numbers
}

// weightedPoolSize is roughly the most entries that weights add to a pool. Weights that would need more are rounded.
const weightedPoolSize = 256

// byWeight repeats each member's number in proportion to its weight, and at least once.
func byWeight(members []bpf.CMember) []uint32 {
	var total, divisor uint64
	for _, member := range members {
		total, divisor = total+uint64(member.Weight), gcd(divisor, uint64(member.Weight))
	}
	weightOfPlace := max(float64(divisor), float64(total)/float64(weightedPoolSize+len(members)), 1)
	numbers := make([]uint32, 0, len(members))
	for _, member := range members {
		for range max(int(float64(member.Weight)/weightOfPlace+0.5), 1) {
			numbers = append(numbers, member.Number)
		}
	}
	return numbers
}

// chooseNodePin returns the number of the endpoint that all the node's own clients use under affinity or source-hash,
// or zero. The nftables table neither remembers nor hashes clients, so the pool then holds only that endpoint.
func (w *Writer) chooseNodePin(id model.PortID, port *model.Port, set model.Set, size, present uint32) uint32 {
	hashes := port.Balancing.Algorithm == model.SourceHash
	if port.Affinity == 0 && !hashes {
		return 0
	}
	numbers := w.numbersOf(id, set, size)
	if len(numbers) == 0 {
		return 0
	}
	if port.Affinity > 0 && slices.Contains(numbers, present) {
		return present
	}
	if hashes {
		client := port.Key.Family.Unspecified()
		for _, addr := range w.node.IPs {
			if model.FamilyOf(addr) == port.Key.Family {
				client = addr
			}
		}
		return w.members.entries[memberKey(id, model.Endpoint{Addr: rendezvous(client, reducedWeights(port, set))})].Number
	}
	// Format 1 kept the affinity of the node's own clients in the map pins. Keep that endpoint across an upgrade.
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
	pool := byWeight(w.membersOf(id, set, size))
	return pool[rand.IntN(len(pool))]
}

// moveNodePin moves the affinity of the node's own clients to target, which the relay has dialed for one of them.
func (w *Writer) moveNodePin(target bpf.CTarget) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	service, set := w.services.entries[target.PortId], model.Set(target.Set)
	if service.AffinitySeconds == 0 ||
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
