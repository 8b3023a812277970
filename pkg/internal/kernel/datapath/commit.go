package datapath

import (
	"encoding/binary"
	"errors"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/store"
)

// CatchUp copies the newest entries into maps that Open had to make anew. Call it just before attaching Programs.
func (d *Datapath) CatchUp() error { return d.store.CatchUp() }

// mostLostFlows bounds the memory that a Report holds for the daemon's life.
const mostLostFlows = 10000

// Report says what became of the stored state.
type Report struct {
	store.Report
	// LostFlows has the addresses and Services of the first flows that were lost.
	LostFlows []Flow
}

// Commit makes these maps the node's current ones. Call it once Programs are attached.
func (d *Datapath) Commit() (report Report, err error) {
	lost := 0
	report.Report, err = d.store.Commit(func(name string, value []byte) {
		var entry bpf.CFlowEntry
		if name != bpf.CMapFlowRecords && name != bpf.CMapFlowHomes {
			return
		}
		if _, err := binary.Decode(value, binary.NativeEndian, &entry); err != nil || name == bpf.CMapFlowHomes &&
			!isLive(&entry.Flow) {
			return
		}
		lost++
		if lost <= mostLostFlows {
			report.LostFlows = append(report.LostFlows, identify(&entry.Flow, d.serviceName(entry.Flow.Target.PortId)))
		}
	})
	// The store counts entries by map, but flows lie in two maps, and most entries of flow_homes hold no live flow.
	// Report a single count of live flows instead.
	if _, migrated := report.Migrated[bpf.CMapFlowRecords]; migrated {
		report.Migrated[FlowTable] = 0
		err = errors.Join(err, eachFlow(d.collection.Maps, func(*bpf.CFlow) { report.Migrated[FlowTable]++ }))
	}
	if lost > 0 {
		report.Lost[FlowTable] = lost
	}
	for _, counts := range []map[string]int{report.Migrated, report.Lost} {
		delete(counts, bpf.CMapFlowRecords)
		delete(counts, bpf.CMapFlowHomes)
	}
	return report, errors.Join(err, d.divertInherited(), d.takeOverFormat1())
}
