package datapath

import (
	"errors"

	"github.com/cilium/ebpf"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

// firstHome is the slot of the first record in the array of homes. The slots below it are in the hash map.
const firstHome = uint32(bpf.CHomeSlotsFIRST_HOME)

// isLive is false of a record that is empty, or is being made or destroyed.
func isLive(flow *bpf.CFlow) bool { return flow.Generation&1 != 0 }

// eachFlow visits the flows of both parts of the table.
func eachFlow(maps map[string]*ebpf.Map, visit func(*bpf.CFlow)) error {
	visitLive := func(_ uint32, entry bpf.CFlowEntry) {
		if isLive(&entry.Flow) {
			visit(&entry.Flow)
		}
	}
	return errors.Join(each(maps, bpf.CMapFlowRecords, visitLive), each(maps, bpf.CMapFlowHomes, visitLive))
}
