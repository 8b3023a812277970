package datapath

import (
	"encoding/binary"
	"errors"
	"time"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/store"
)

// longestCopy ends the wait of new connections, should the daemon die before Commit.
const longestCopy = 3 * time.Second

// CatchUp copies the newest flows into maps that Open had to make anew. Call it
// just before attaching Programs. If the flow table is one of those, new
// connections wait until Commit: Programs would break one that the copy missed.
func (d *Datapath) CatchUp() error {
	if d.store.Migrates(bpf.CMapFlows) || d.store.Migrates(bpf.CMapLegs) {
		if err := d.holdConnections(kernelTime() + uint64(longestCopy)); err != nil {
			return err
		}
	}
	return d.store.CatchUp()
}

func (d *Datapath) holdConnections(until uint64) error {
	return d.collection.Maps[bpf.CMapCopyingUntil].Put(uint32(0), until)
}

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
	released := d.holdConnections(0)
	report.Report, err = d.store.Commit(func(name string, value []byte) {
		var entry bpf.CFlowEntry
		if name != bpf.CMapFlows || len(report.LostFlows) == mostLostFlows {
			return
		}
		if _, err := binary.Decode(value, binary.NativeEndian, &entry); err == nil {
			report.LostFlows = append(report.LostFlows, identify(&entry.Flow, d.serviceName(entry.Flow.PortId)))
		}
	})
	return report, errors.Join(released, err, d.divertInherited())
}
