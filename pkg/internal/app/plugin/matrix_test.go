package plugin

import (
	"strings"
	"testing"

	"github.com/sluice-proxy/sluice/internal/golden"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

func TestTheMatrixIsBadNewsOnlyForAFailureOrASilentNode(t *testing.T) {
	matrix := &Matrix{Rows: []Row{
		{Node: "a", Client: "pod", Family: "IPv4", Results: []Result{
			{Check: "CLUSTER-IP", Outcome: passed}, {Check: "LOCALHOST", Outcome: skipped},
		}},
		{Node: "a", Client: "host", Family: "IPv6", Results: []Result{
			{Check: "CLUSTER-IP", Outcome: passed}, {Check: "LOCALHOST", Outcome: off, Error: "connection refused"},
		}},
	}}
	if !matrix.OK() {
		t.Error("a check that is skipped or off is bad news")
	}
	silent := []Silence{{Nodes: []string{"b"}, Error: "the probe pod did not start"}}
	if (&Matrix{Rows: matrix.Rows, Silent: silent}).OK() {
		t.Error("a silent node is good news")
	}
	matrix.Rows[0].Results[0] = Result{Check: "CLUSTER-IP", Outcome: failed, Error: "i/o timeout"}
	if matrix.OK() {
		t.Error("a failure is good news")
	}
	matrix.Silent = silent
	var text strings.Builder
	if err := report.Write(&text, matrix, false); err != nil {
		t.Fatal(err)
	}
	golden.Compare(t, "testdata/matrix.txt", text.String())
}
