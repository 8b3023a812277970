package flowlog

import (
	"context"
	"errors"
	"testing"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/admin"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

func TestEventsWithoutNamesAreLostOnlyToAFilterByPod(t *testing.T) {
	noDaemon := func(_ context.Context, subjects []admin.Subject) ([]report.Owner, error) {
		return make([]report.Owner, len(subjects)), errors.New("no daemon")
	}
	for pod, want := range map[string]report.Event{"": {Event: "end"}, "shop/web-0": {Event: "lost", Lost: 1}} {
		f := Follower{Filter: &report.Filter{Pod: pod}, Owners: noDaemon}
		lines := f.lines(t.Context(), []datapath.Event{{Service: "shop/web"}}, 0)
		if len(lines) != 1 || lines[0].Event != want.Event || lines[0].Lost != want.Lost {
			t.Errorf("with --pod=%q the lines are %+v, want %+v", pod, lines, want)
		}
	}
}
