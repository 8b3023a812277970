package inspect

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/sluice-proxy/sluice/internal/golden"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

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
			if err != nil {
				t.Fatal(err)
			}
			golden.Compare(t, path+".txt", got.String())
		}
	})
}
