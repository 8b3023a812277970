package inspect

import (
	"encoding/json"
	"flag"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/google/go-cmp/cmp"

	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

var update = flag.Bool("update", false, "rewrite the golden files")

// Each report is read from its JSON. The ages in it count from the start of 2000, where synctest's clock begins.
func TestTextOfTheReportsThatOnlyANodeGives(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for name, r := range map[string]report.Report{
			"status": new(Status), "name": new(report.NameExplanation), "lost": new(report.LostFlows),
		} {
			path := filepath.Join("testdata", name)
			data, err := os.ReadFile(path + ".json")
			if err == nil {
				err = json.Unmarshal(data, r)
			}
			var got strings.Builder
			if err == nil {
				err = report.Write(&got, r, false)
			}
			if err == nil && *update {
				err = os.WriteFile(path+".txt", []byte(got.String()), 0o644)
			}
			if err != nil {
				t.Fatal(err)
			}
			want, _ := os.ReadFile(path + ".txt") // the comparison shows a failure
			if diff := cmp.Diff(string(want), got.String()); diff != "" {
				t.Errorf("%s (-want +got):\n%s", name, diff)
			}
		}
	})
}
