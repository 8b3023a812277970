package datapath

import (
	"os"
	"slices"
	"testing"

	"github.com/cilium/ebpf/btf"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/store"
)

// The upgrade from format 1 needs that release's own programs, and so is tested in test/compat.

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
			moved := btf.Member{Name: member.Name, Type: mirrored(t, member.Type), Offset: offset}
			mirror.Members = append(mirror.Members, moved)
		}
		return mirror
	}
	return typ
}

// storeInAnotherLayout does what a release would that had moved every field of the flow table.
func storeInAnotherLayout(t *testing.T, pinDir string) store.Report {
	spec, err := loadSpec(Options{})
	must(t, err)
	for _, name := range []string{bpf.CMapFlowRecords, bpf.CMapFlowHomes, bpf.CMapFlowIndex} {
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
	before := openRig(t, Options{PinDir: pinDir})
	before.openRelay()
	var spliced []connection
	for range each {
		spliced = append(spliced, before.splice(g))
		before.open(g.route(before, model.UDP, model.Direct))
	}
	_, err := before.Commit()
	must(t, err)

	report := storeInAnotherLayout(t, pinDir)
	if report.Migrated[bpf.CMapFlowRecords] < each || report.Migrated[bpf.CMapFlowHomes] == 0 || len(report.Lost) > 0 {
		t.Fatalf("on the way there: %+v", report)
	}
	after := openRig(t, Options{PinDir: pinDir})
	if report, err := after.Commit(); report.Migrated[FlowTable] != 2*each || len(report.Lost) > 0 || err != nil {
		t.Fatalf("on the way back: %+v, %v", report, err)
	}
	for _, c := range spliced {
		after.expectVerdict("the client's data", arriving, c.client.say(0, 0, "hello").frame(), redirect)
		after.expectOutcome(c.id, contract.Waiting)
		after.expectVerdict("its acknowledgement", forwarded, c.endpoint.say(0, 5, "").frame(), next)
		after.expectOutcome(c.id, contract.Taken)
	}
}

func TestAResizedTableGetsTheFlowsThatStartDuringTheTakeover(t *testing.T) {
	pinDir, g := newPinDir(t), newGenerator()
	old := openRig(t, Options{PinDir: pinDir})
	early := g.route(old, model.UDP, model.Direct)
	old.open(early)
	_, err := old.Commit()
	must(t, err)

	resized := openRig(t, Options{PinDir: pinDir, MaxFlows: 4096})
	late := early.fromAnother(g)
	old.open(late)
	must(t, resized.CatchUp())
	if report, err := resized.Commit(); report.Migrated[FlowTable] != 2 || err != nil {
		t.Errorf("the copy gave %+v, %v", report, err)
	}
	for _, way := range []route{early, late} {
		if got, want := resized.find(way).ID, old.find(way).ID; got != want {
			t.Errorf("flow %#x has become %#x", want, got)
		}
	}
}

func TestACommitThatLosesFlowsAndThenFailsReturnsItsError(t *testing.T) {
	pinDir, g := newPinDir(t), newGenerator()
	old := openRig(t, Options{PinDir: pinDir})
	for range 100 {
		old.open(g.route(old, model.UDP, model.Direct))
	}
	_, err := old.Commit()
	must(t, err)

	shrunk := openRig(t, Options{PinDir: pinDir, MaxFlows: 64})
	must(t, os.RemoveAll(pinDir))
	if report, err := shrunk.Commit(); err == nil || report.Lost[FlowTable] == 0 {
		t.Errorf("the commit gave %+v, %v", report.Report, err)
	}
}
