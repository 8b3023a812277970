package inspect

import (
	"fmt"
	"net/netip"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

func describeBalancing(found datapath.Balancing) report.Balancing {
	b := report.Balancing{
		Algorithm: found.Algorithm.String(), SlowStartSeconds: found.SlowStart.Seconds(), Holds: found.Holds,
	}
	if found.Proxy != 0 {
		b.ProxyProtocol = fmt.Sprint("v", found.Proxy)
	}
	return b
}

// describeChoice says how the endpoint in an explanation was picked, so that the reader knows whether a real flow would
// get the same one.
func describeChoice(found datapath.Explanation) string {
	rule := map[model.Algorithm]string{
		model.Random:          "one random draw, by weight",
		model.RoundRobin:      "whose turn is next",
		model.LeastConnection: "the less loaded of two random draws",
		model.SourceHash:      "by the hash of the client's address, on every node",
	}[found.Balancing.Algorithm]
	if found.Affinity {
		return "the client's pin, or without one " + rule
	}
	return rule
}

// memberID names an endpoint of one port.
type memberID struct {
	port model.PortID
	addr netip.AddrPort
}

// countOpenFlows counts the flows that each endpoint has from this node.
func countOpenFlows(flows []datapath.Flow) map[memberID]int {
	counts := map[memberID]int{}
	for i := range flows {
		if f := &flows[i]; f.Open {
			counts[memberID{f.Port, f.Endpoint}]++
		}
	}
	return counts
}
