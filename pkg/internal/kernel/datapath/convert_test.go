package datapath

import (
	"testing"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

// The model cannot import the generated enums, and its values go into the maps by a cast.
func TestTheModelNumbersItsEnumsAsEBPFDoes(t *testing.T) {
	expectSameNumbers(t, map[model.FrontendKind]bpf.CFrontendKind{
		model.ClusterIP: bpf.CFrontendKindKIND_CLUSTER_IP, model.NodePort: bpf.CFrontendKindKIND_NODE_PORT,
		model.LoadBalancer: bpf.CFrontendKindKIND_LOAD_BALANCER, model.ExternalIP: bpf.CFrontendKindKIND_EXTERNAL_IP,
	})
	expectSameNumbers(t, map[model.Set]bpf.CEndpointSet{
		model.ClusterSet: bpf.CEndpointSetSET_CLUSTER, model.LocalSet: bpf.CEndpointSetSET_LOCAL,
		model.SpareSet: bpf.CEndpointSetSET_SPARE,
	})
	expectSameNumbers(t, map[model.Algorithm]bpf.CAlgorithm{
		model.Random:          bpf.CAlgorithmALGORITHM_RANDOM,
		model.RoundRobin:      bpf.CAlgorithmALGORITHM_ROUND_ROBIN,
		model.LeastConnection: bpf.CAlgorithmALGORITHM_LEAST_CONNECTION,
		model.SourceHash:      bpf.CAlgorithmALGORITHM_SOURCE_HASH,
	})
}

func expectSameNumbers[Go ~uint8, C ~uint32](t *testing.T, pairs map[Go]C) {
	t.Helper()
	for inGo, inC := range pairs {
		if C(inGo) != inC {
			t.Errorf("%v is %d in the model, and %d in eBPF", inGo, uint8(inGo), inC)
		}
	}
}
