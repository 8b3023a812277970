package datapath

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

// laneReasons gives each reason its number in the maps. New ones go at the end.
var laneReasons = []model.LaneReason{
	model.ReasonDefault, model.ReasonProtocol, model.ReasonNode,
	model.ReasonPolicy, model.ReasonAnnotation, model.ReasonNoAccess, model.ReasonProxyHeader,
}

// applyService adds all that the Service needs, then removes what only its
// earlier versions did.
func (w *Writer) applyService(service *model.Service) error {
	if err := w.checkRoom(service); err != nil {
		return err
	}
	earlier := w.applied[service.Name]
	if !slices.Contains(earlier, service) {
		w.applied[service.Name] = append(earlier, service)
	}
	noRanges := w.checkRanges(service)
	for i := range service.Ports {
		if err := w.writePort(&service.Ports[i], noRanges == nil); err != nil {
			return err
		}
	}
	conflicts, err := w.claimFrontends(service)
	if err != nil {
		return err
	}
	for _, old := range earlier {
		if err := w.retire(old, service, noRanges == nil); err != nil {
			return err
		}
	}
	w.applied[service.Name] = []*model.Service{service}
	if len(service.Ports) == 0 && len(service.Foreign) == 0 {
		delete(w.applied, service.Name)
	}
	return errors.Join(conflicts, noRanges)
}

// checkRoom makes sure that the maps can hold the whole Service before any of it is written. Otherwise a Service that
// is too large would use up the free entries that smaller ones could have had.
func (w *Writer) checkRoom(service *model.Service) error {
	var ports, frontends, members, choices int
	for i := range service.Ports {
		port := &service.Ports[i]
		id := port.Key.ID()
		stored, present := w.services.entries[uint64(id)]
		ports += count(!present)
		choices -= int(stored.SetSize[model.ClusterSet] + stored.SetSize[model.LocalSet])
		choices -= int(w.balancings.entries[uint64(id)].Lines[model.SpareSet].Size)
		for _, frontend := range port.Frontends {
			_, present := w.frontends.entries[frontendKey(port.Key.Protocol, frontend.Addr)]
			frontends += count(!present)
		}
		for _, endpoint := range port.Endpoints {
			_, present := w.members.entries[memberKey(id, endpoint)]
			members += count(!present)
			choices += count(endpoint.InCluster) + count(endpoint.InLocal) + count(endpoint.InSpare)
		}
	}
	return cmp.Or(w.services.reserve(ports), w.frontends.reserve(frontends), w.members.reserve(members),
		w.choices.reserve(choices))
}

func count(condition bool) int {
	if condition {
		return 1
	}
	return 0
}

func memberKey(id model.PortID, endpoint model.Endpoint) bpf.CMemberKey {
	return bpf.CMemberKey{PortId: uint64(id), Endpoint: toEndpoint(endpoint.Addr)}
}

func (w *Writer) writePort(port *model.Port, withRanges bool) error {
	id := port.Key.ID()
	w.touchPort(id, port.Key.Protocol)
	if port.Affinity > 0 {
		if err := w.growAtFirstUse(bpf.CMapPins); err != nil {
			return err
		}
	}
	if withRanges {
		if err := w.writeRanges(sourceRanges(port)); err != nil {
			return err
		}
	}
	// An endpoint that leaves a set stays marked as in it until it is gone from the map choices. The second call of
	// writeMembers, below, clears the mark.
	if err := w.writeMembers(id, port, true); err != nil {
		return err
	}
	var sizes [3]uint32
	for _, set := range model.Sets() {
		size, err := w.writeChoices(id, set, port.Members(set))
		if err != nil {
			return err
		}
		sizes[set] = size
	}
	entry := w.serviceEntry(id, port, sizes)
	if entry.HasBalancing {
		if err := w.writeBalancing(id, port); err != nil {
			return err
		}
	}
	if err := w.services.set(uint64(id), entry); err != nil {
		return err
	}
	if !entry.HasBalancing {
		if err := w.removeBalancing(id); err != nil {
			return err
		}
	}
	return errors.Join(w.trimChoices(id, sizes), w.writeMembers(id, port, false))
}

func (w *Writer) touchPort(id model.PortID, protocol model.Protocol) {
	w.touched.ports[uint64(id)] = true
	w.udpTouched = w.udpTouched || protocol == model.UDP
}

func (w *Writer) serviceEntry(id model.PortID, port *model.Port, sizes [3]uint32) bpf.CService {
	old := w.services.entries[uint64(id)]
	entry := bpf.CService{
		AffinitySince: old.AffinitySince, AffinitySeconds: uint32(port.Affinity / time.Second),
		InternalLocal: port.InternalLocal, ExternalLocal: port.ExternalLocal, HasSourceRanges: len(port.SourceRanges) > 0,
		Direct: port.Lane == model.Direct, Adaptive: port.Adaptive,
		LaneReason: uint8(max(slices.Index(laneReasons, port.LaneReason), 0)),
		Protocol:   uint8(port.Key.Protocol), Family: uint8(port.Key.Family), Dns: port.DNS,
		HasBalancing: port.Balancing != (model.Balancing{}) || sizes[model.SpareSet] > 0 || port.IsWeighted(),
	}
	for _, set := range [...]model.Set{model.ClusterSet, model.LocalSet} {
		entry.SetSize[set], entry.NodePin[set] = sizes[set], w.chooseNodePin(id, port, set, sizes[set], old.NodePin[set])
	}
	copy(entry.Name[:], port.Key.String())
	if entry.AffinitySeconds != old.AffinitySeconds {
		entry.AffinitySince = kernelTime()
	}
	return entry
}

// writeMembers writes the port's endpoints to the map members. With keepOld, each also stays in the sets that it is
// leaving.
func (w *Writer) writeMembers(id model.PortID, port *model.Port, keepOld bool) error {
	for _, endpoint := range port.Endpoints {
		key := memberKey(id, endpoint)
		member := w.members.entries[key]
		was, wasSpare := member.InSet, member.Spare
		moved := member.Number != 0 && member.Elsewhere != endpoint.Elsewhere
		member.Number = cmp.Or(member.Number, w.numbers.reserved[key])
		member.KeepsFlows, member.Elsewhere = endpoint.KeepsFlows(), endpoint.Elsewhere
		member.InSet = [2]bool{endpoint.InCluster || keepOld && was[0], endpoint.InLocal || keepOld && was[1]}
		member.Spare, member.Weight = endpoint.InSpare || keepOld && wasSpare, endpoint.Weight
		if was == [2]bool{} && !wasSpare && endpoint.TakesFlows() {
			member.Since = kernelTime()
		}
		if err := w.members.set(key, member); err != nil {
			return err
		}
		if moved {
			w.table.SetEndpoint(member.Number, endpoint.Addr, !endpoint.Elsewhere)
		}
		delete(w.numbers.reserved, key)
	}
	return nil
}

func (w *Writer) removeMember(key bpf.CMemberKey) error {
	member, present := w.members.entries[key]
	if err := w.members.remove(key); err != nil || !present {
		return err
	}
	w.numbers.retire(member.Number)
	return nil
}

// retire removes the entries that old has and current does not.
func (w *Writer) retire(old, current *model.Service, withRanges bool) error {
	if err := w.releaseFrontends(old, current); err != nil {
		return err
	}
	for i := range old.Ports {
		port := findPort(current, old.Ports[i].Key)
		var kept []bpf.CRangeKey
		if withRanges {
			kept = sourceRanges(port)
		}
		if err := errors.Join(w.retirePort(&old.Ports[i], port),
			w.retireRanges(sourceRanges(&old.Ports[i]), kept)); err != nil {
			return err
		}
	}
	return nil
}

// findPort returns a port with nothing in it if the Service has none with that key.
func findPort(service *model.Service, key model.PortKey) *model.Port {
	for i := range service.Ports {
		if service.Ports[i].Key == key {
			return &service.Ports[i]
		}
	}
	return new(model.Port)
}

func (w *Writer) retirePort(old, current *model.Port) error {
	id := old.Key.ID()
	w.touchPort(id, old.Key.Protocol)
	if current.Key != old.Key {
		if err := errors.Join(w.services.remove(uint64(id)), w.removeBalancing(id),
			w.trimChoices(id, [3]uint32{})); err != nil {
			return err
		}
	}
	for _, endpoint := range old.Endpoints {
		if _, stays := current.Endpoint(endpoint.Addr); !stays {
			if err := w.removeMember(memberKey(id, endpoint)); err != nil {
				return err
			}
		}
	}
	return nil
}
