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
	report.Report, err = d.store.Commit(func(name string, value []byte) {
		var entry bpf.CFlowEntry
		if name != bpf.CMapFlowRecords || len(report.LostFlows) == mostLostFlows {
			return
		}
		if _, err := binary.Decode(value, binary.NativeEndian, &entry); err == nil {
			report.LostFlows = append(report.LostFlows, identify(&entry.Flow, d.serviceName(entry.Flow.Target.PortId)))
		}
	})
	for _, counts := range []map[string]int{report.Migrated, report.Lost} {
		if count, present := counts[bpf.CMapFlowRecords]; present {
			counts[FlowTable] = count
			delete(counts, bpf.CMapFlowRecords)
		}
	}
	return report, errors.Join(err, d.divertInherited(), d.takeOverFormat1())
}
