package datapath

import (
	"maps"
	"net/netip"
	"slices"
	"testing"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/nftables"
)

func TestNumbersGoRoundAndSkipThoseInUse(t *testing.T) {
	n := newNumbers()
	for _, inherited := range []uint32{nftables.MaxNumber - 1, 1, 3, 4} {
		n.used[inherited] = true
	}
	n.last = nftables.MaxNumber - 1
	n.retire(3)
	n.expire()
	n.retire(4)
	if freed := n.expire(); !slices.Equal(freed, []uint32{3}) {
		t.Errorf("the second sweep freed %v", freed)
	}
	got := []uint32{n.next(), n.next(), n.next(), n.next()}
	if want := []uint32{nftables.MaxNumber, 2, 3, 5}; !slices.Equal(got, want) {
		t.Errorf("the numbers are %v, want %v", got, want)
	}
}

func TestANumberOutlivesItsEndpointByASweep(t *testing.T) {
	r := newRig(t)
	expect := func(step string, want ...uint32) {
		t.Helper()
		if got := slices.Sorted(maps.Keys(r.tableEndpoints())); !slices.Equal(got, want) {
			t.Fatalf("%s, the table has the numbers %v, want %v", step, got, want)
		}
	}
	r.apply(sized("web", 0, 2))
	r.apply(sized("web", 1, 1))
	expect("once the first endpoint has left", 1, 2)
	r.apply(sized("web", 0, 2))
	must(t, r.dropRetiredNumbers())
	expect("a sweep after it has come back", 1, 2, 3)
	must(t, r.dropRetiredNumbers())
	expect("after another sweep", 2, 3)
}

func TestASuccessorKeepsNumbersAndGivesThemToMembersWithout(t *testing.T) {
	r := newRig(t)
	r.apply(sized("web", 0, 3))
	before := r.tableEndpoints()
	// Format 1 had no numbers.
	for key, member := range r.members.entries {
		if member.Number == 2 {
			member.Number = 0
			must(t, r.members.write(key, member))
		}
	}
	must(t, r.Reload())
	must(t, r.commitTable())
	want := map[uint32]netip.AddrPort{1: before[1], 3: before[3], 4: before[2]}
	if got := r.tableEndpoints(); !maps.Equal(got, want) {
		t.Errorf("the table has %v, want %v", got, want)
	}
}

func TestASuccessorDoesNotReuseTheNumberOfAnEndpointThatHasGone(t *testing.T) {
	r := newRig(t)
	r.apply(sized("web", 0, 2))
	r.apply(sized("web", 0, 1))
	must(t, r.Reload())
	r.apply(sized("other", 5, 1))
	if got := slices.Sorted(maps.Keys(r.tableEndpoints())); !slices.Equal(got, []uint32{1, 3}) {
		t.Errorf("the table has the numbers %v, want 1 and 3", got)
	}
}
