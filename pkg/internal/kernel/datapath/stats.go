package datapath

import (
	"errors"
	"fmt"

	"github.com/cilium/ebpf"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

// Stats returns the kernel's counters. It walks the maps to tell how full they are.
func (r *Reader) Stats() (Stats, error) {
	stats, err := readCounters(r.maps[bpf.CMapCounters])
	tally := func(name string, walk func(map[string]*ebpf.Map, string) (int, error)) {
		entries, walkErr := walk(r.maps, name)
		stats.Maps, err = append(stats.Maps, MapFill{name, entries, capacityOf(name, r.maps[name])}),
			errors.Join(err, walkErr)
	}
	tally(bpf.CMapFlowRecords, func(maps map[string]*ebpf.Map, _ string) (flows int, err error) {
		err = eachFlow(maps, func(*bpf.CFlow) { flows++ })
		return flows, err
	})
	stats.Maps[0].Name = FlowTable
	tally(bpf.CMapFrontends, size[bpf.CFrontendKey, bpf.CFrontend])
	tally(bpf.CMapMembers, size[bpf.CMemberKey, bpf.CMember])
	tally(bpf.CMapPins, size[bpf.CPinKey, bpf.CPin])
	tally(bpf.CMapServices, size[uint64, bpf.CService])
	tally(bpf.CMapAddresses, size[bpf.CAddress, uint32])
	tally(bpf.CMapChoices, size[bpf.CChoiceKey, bpf.CEndpoint])
	tally(bpf.CMapLinks, size[uint32, bpf.CLink])
	tally(bpf.CMapRanges, size[bpf.CRangeKey, uint8])
	return stats, err
}

func size[K, V comparable](maps map[string]*ebpf.Map, name string) (entries int, err error) {
	err = each(maps, name, func(K, V) { entries++ })
	return entries, err
}

func readCounters(m *ebpf.Map) (Stats, error) {
	stats := Stats{
		Flows: map[Carrier]uint64{}, Bytes: map[Carrier]uint64{},
		Refused: map[Reason]uint64{}, Dropped: map[Reason]uint64{}, Diverted: map[Reason]uint64{},
		Discarded: map[Reason]uint64{}, LocalhostRefusals: map[Transport]uint64{},
		FailedDials: map[contract.Cause]uint64{}, FailedFlows: map[contract.Cause]uint64{},
	}
	byEffect := map[effect]map[Reason]uint64{
		refused: stats.Refused, dropped: stats.Dropped, diverted: stats.Diverted, discarded: stats.Discarded, passed: {},
	}
	var perCPU []bpf.CCounters
	if err := m.Lookup(uint32(0), &perCPU); err != nil {
		return stats, fmt.Errorf("read the kernel's counters: %w", err)
	}
	for i := range perCPU {
		counters := &perCPU[i]
		stats.Retries += counters.Retries
		stats.DNSHits += counters.DnsHits
		for _, family := range model.Families() {
			for number, protocol := range [...]model.Protocol{model.TCP, model.UDP, model.SCTP} {
				stats.LocalhostRefusals[Transport{family,
					protocol}] += counters.LocalhostRefusals[3*familyIndex(family)+number]
			}
		}
		for number, carrier := range carriers {
			stats.Flows[carrier] += counters.Flows[number]
			stats.Bytes[carrier] += counters.Bytes[number]
		}
		for number, cause := range causes {
			stats.FailedDials[cause] += counters.DialFailures[number]
			stats.FailedFlows[cause] += counters.FailedFlows[number]
		}
		for number, info := range reasons {
			byEffect[info.effect][info.name] += counters.Reasons[number]
		}
	}
	return stats, nil
}
