package datapath

import (
	"fmt"
	"net/netip"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

const (
	// mostRangesOfService keeps one Service from filling the map that all share. Each port has its own copy of them.
	mostRangesOfService = 32768
	// rangesOfNode is the room that is kept for the ranges of pods and of cluster IPs.
	rangesOfNode = 1024
)

// checkRanges returns an error if the Service's source ranges do not fit in the map. Its load-balancer IPs then admit
// no client, because keeping the previous ranges could admit clients that the new ones exclude.
func (w *Writer) checkRanges(service *model.Service) error {
	const effect = "so its load-balancer IPs admit no one"
	total := 0
	for i := range service.Ports {
		total += len(service.Ports[i].SourceRanges)
	}
	if total > mostRangesOfService {
		return fmt.Errorf("%w: its ports have %d source ranges between them, and the limit is %d, %s",
			model.ErrUnservable, total, mostRangesOfService, effect)
	}
	added := 0
	for i := range service.Ports {
		for _, key := range sourceRanges(&service.Ports[i]) {
			_, present := w.ranges.entries[key]
			added += count(!present)
		}
	}
	if added == 0 {
		return nil
	}
	if err := w.ranges.reserve(added + rangesOfNode); err != nil {
		return fmt.Errorf("%w, %s", err, effect)
	}
	return nil
}

func sourceRanges(port *model.Port) []bpf.CRangeKey {
	if len(port.SourceRanges) == 0 {
		return nil
	}
	id, keys := port.Key.ID(), make([]bpf.CRangeKey, len(port.SourceRanges))
	for i, prefix := range port.SourceRanges {
		keys[i] = toRange(bpf.CRangeKindRANGE_SOURCES, id, prefix)
	}
	return keys
}

// admitsNode reports whether the port's source ranges, as the map holds them, have one of the node's addresses.
func (w *Writer) admitsNode(port model.PortID, family model.Family) bool {
	for address := range w.nodeFlags {
		addr := fromAddress(address)
		if model.FamilyOf(addr) != family || addr.IsLoopback() {
			continue
		}
		for bits := range addr.BitLen() + 1 {
			if _, listed := w.ranges.entries[toRange(bpf.CRangeKindRANGE_SOURCES, port, netip.PrefixFrom(addr, bits))]; listed {
				return true
			}
		}
	}
	return false
}

func (w *Writer) writeRanges(keys []bpf.CRangeKey) error {
	for _, key := range keys {
		if err := w.ranges.set(key, 1); err != nil {
			return err
		}
	}
	return nil
}

// retireRanges removes the keys that old has and current does not.
func (w *Writer) retireRanges(old, current []bpf.CRangeKey) error {
	kept := make(map[bpf.CRangeKey]bool, len(current))
	for _, key := range current {
		kept[key] = true
	}
	for _, key := range old {
		if kept[key] {
			continue
		}
		if err := w.ranges.remove(key); err != nil {
			return err
		}
	}
	return nil
}
