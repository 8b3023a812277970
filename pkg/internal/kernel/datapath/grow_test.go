package datapath

import (
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

func (r *rig) expectGrown(want bool) {
	r.t.Helper()
	for name := range fullSizes {
		// Only Services with balancing annotations fill these.
		unused := name == bpf.CMapBalancings || name == bpf.CMapPages || name == bpf.CMapLoads
		if size := r.maps[name].MaxEntries(); (size >= middleSize) != (want && !unused) {
			r.t.Errorf("map %s has room for %d", name, size)
		}
	}
}

func TestMapsGrowUnderTrafficAndStayGrown(t *testing.T) {
	pinDir, g := newPinDir(t), newGenerator()
	first := openRig(t, Options{PinDir: pinDir})
	_, err := first.Commit()
	must(t, err)
	first.expectGrown(false)

	var ways []route
	for range first.maps[bpf.CMapServices].MaxEntries() + 10 {
		ways = append(ways, g.route(first, model.UDP, model.Direct))
		first.open(ways[g.IntN(len(ways))].fromAnother(g))
	}
	sticky := sized("sticky", 0, 1)
	sticky.Ports[0].Affinity = time.Hour
	first.apply(sticky)
	first.expectGrown(true)

	tools, err := OpenReader(pinDir)
	must(t, err)
	defer tools.Close()
	if ports, err := tools.Ports(); len(ports) != len(ways)+1 {
		t.Errorf("the tools see %d ports of %d: %v", len(ports), len(ways)+1, err)
	}

	second := openRig(t, Options{PinDir: pinDir})
	second.expectGrown(true)
	for _, way := range ways {
		second.open(way)
	}
	if report, err := second.Commit(); len(report.Migrated)+len(report.Lost) > 0 || err != nil {
		t.Errorf("the second daemon should have the same maps: %+v, %v", report, err)
	}
}
