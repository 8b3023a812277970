package datapath

import (
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

func (r *rig) expectFullSize(want bool) {
	r.t.Helper()
	for name, full := range fullSizes {
		if size := r.maps[name].MaxEntries(); (size == full) != want {
			r.t.Errorf("map %s has room for %d of %d", name, size, full)
		}
	}
}

func TestMapsGrowUnderTrafficAndStayGrown(t *testing.T) {
	pinDir, g := newPinDir(t), newGenerator()
	first := openRig(t, Options{PinDir: pinDir})
	_, err := first.Commit()
	must(t, err)
	first.expectFullSize(false)

	var ways []route
	for range first.maps[bpf.CMapServices].MaxEntries() + 10 {
		ways = append(ways, g.route(first, model.UDP, model.Direct))
		first.open(ways[g.IntN(len(ways))].fromAnother(g))
	}
	sticky := sized("sticky", 0, 1)
	sticky.Ports[0].Affinity = time.Hour
	first.apply(sticky)
	first.expectFullSize(true)

	tools, err := OpenReader(pinDir)
	must(t, err)
	defer tools.Close()
	if ports, err := tools.Ports(); len(ports) != len(ways)+1 {
		t.Errorf("the tools see %d ports of %d: %v", len(ports), len(ways)+1, err)
	}

	second := openRig(t, Options{PinDir: pinDir})
	second.expectFullSize(true)
	for _, way := range ways {
		second.open(way)
	}
	if report, err := second.Commit(); len(report.Migrated)+len(report.Lost) > 0 || err != nil {
		t.Errorf("the second daemon should have the same maps: %+v, %v", report, err)
	}
}
