package datapath

import (
	"errors"

	"github.com/cilium/ebpf"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

// firstHome is the first slot number of flow_homes, the array that holds a TCP flow's record at the hash of its tuple.
// Lower slots are keys of the hash map flow_records.
const firstHome = uint32(bpf.CHomeSlotsFIRST_HOME)

// isLive reports whether a record holds a flow. Its generation is even while it is empty, or being made or destroyed.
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
