package datapath

import (
	"log/slog"
	"net/netip"
	"slices"
	"testing"

	"github.com/cilium/ebpf/btf"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/store"
)

// mirrored returns the type with the fields of every struct in the opposite order.
func mirrored(t *testing.T, typ btf.Type) btf.Type {
	switch typ := btf.UnderlyingType(typ).(type) {
	case *btf.Array:
		return &btf.Array{Index: typ.Index, Type: mirrored(t, typ.Type), Nelems: typ.Nelems}
	case *btf.Struct:
		mirror := &btf.Struct{Name: typ.Name, Size: typ.Size}
		for _, member := range slices.Backward(typ.Members) {
			size, err := btf.Sizeof(member.Type)
			must(t, err)
			offset := btf.Bits(8*(int(typ.Size)-size)) - member.Offset
			mirror.Members = append(mirror.Members, btf.Member{Name: member.Name, Type: mirrored(t, member.Type), Offset: offset})
		}
		return mirror
	}
	return typ
}

// storeInAnotherLayout does what a release would that had moved every field of the flow table.
func storeInAnotherLayout(t *testing.T, pinDir string) store.Report {
	spec, err := loadSpec(Options{})
	must(t, err)
	for _, name := range []string{bpf.CMapFlows, bpf.CMapLegs} {
		table := spec.Maps[name]
		table.Key, table.Value = mirrored(t, table.Key), mirrored(t, table.Value)
	}
	other, err := store.Open(pinDir, spec, FormatVersion)
	must(t, err)
	defer other.Close()
	report, err := other.Commit(nil)
	must(t, err)
	return report
}

func TestLiveFlowsSurviveAnotherLayout(t *testing.T) {
	const each = 50
	pinDir, g := newPinDir(t), newGenerator()
	before := openRig(t, pinDir)
	before.openRelay()
	var handedOff []relayed
	var ways []route
	var sources []netip.AddrPort
	for i := range each {
		handedOff = append(handedOff, before.shakeHands(g))
		before.expectOutcome(handedOff[i], contract.Taken)
		ways = append(ways, g.route(before, model.UDP, model.Direct))
		sources = append(sources, before.open(ways[i]))
	}
	_, err := before.Commit()
	must(t, err)

	if report := storeInAnotherLayout(t, pinDir); report.Migrated[bpf.CMapFlows] != 2*each || len(report.Lost) > 0 {
		t.Fatalf("on the way there: %+v", report)
	}
	after := openRig(t, pinDir)
	if report, err := after.Commit(); report.Migrated[bpf.CMapFlows] != 2*each || len(report.Lost) > 0 || err != nil {
		t.Fatalf("on the way back: %+v, %v", report, err)
	}
	for i, c := range handedOff {
		in, out := g.crossing(c.backend, c.dialer, c.front, c.client)
		after.expect("the endpoint's segment", arriving, in.frame(), out.frame())
		if source := after.open(ways[i]); source != sources[i] {
			t.Errorf("a flow came from %s, and now comes from %s", sources[i], source)
		}
	}
}

func TestNoConnectionStartsBehindTheLastCopy(t *testing.T) {
	pinDir, g := newPinDir(t), newGenerator()
	old := openRig(t, pinDir)
	tcp, udp := g.route(old, model.TCP, model.Direct), g.route(old, model.UDP, model.Direct)
	_, err := old.Commit()
	must(t, err)
	must(t, openRig(t, pinDir).CatchUp())
	old.open(tcp.fromAnother(g)) // a daemon with the same table copies nothing

	resized, err := Open(Options{PinDir: pinDir, Mark: testMark, MaxFlows: 4096, Log: slog.New(slog.DiscardHandler)})
	must(t, err)
	defer resized.Close()
	must(t, resized.CatchUp())
	if verdict, _, err := old.run(arriving, tcp.first.frame()); verdict != drop {
		t.Errorf("a SYN during the copy got verdict %d, %v", verdict, err)
	}
	old.open(udp)
	if report, err := resized.Commit(); report.Migrated[bpf.CMapFlows] != 2 || err != nil {
		t.Errorf("the copy gave %+v, %v", report, err)
	}
	(&rig{resized, t}).open(tcp)
}
