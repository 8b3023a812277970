package nftables

import (
	"encoding/binary"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	library "github.com/google/nftables"
	"github.com/vishvananda/netlink"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/internal/netlab"
)

func flushConntrack() error { return netlink.ConntrackTableFlush(netlink.ConntrackTable) }

// read returns the kernel's elements, and the comments of its rules, by the name of their set or chain. A pool's tag
// depends on history, so it is replaced by the pool's choices.
func read(t testing.TB, ns *netlab.Namespace) map[string][]string {
	t.Helper()
	conn, err := library.New(library.WithNetNSFd(ns.FD()), library.AsLasting())
	must(t, err)
	defer func() { must(t, conn.CloseLasting()) }()
	table := &library.Table{Family: library.TableFamilyINet, Name: tableName}
	sets, err := conn.GetSets(table)
	must(t, err)
	elements := map[string][]library.SetElement{}
	for _, s := range sets {
		name := strings.TrimSuffix(s.Name, otherSuffix)
		if _, twice := elements[name]; twice {
			t.Errorf("the table has two sets %s", name)
		}
		elements[name], err = conn.GetSetElements(s)
		must(t, err)
	}
	found, pools := map[string][]string{}, map[string][]string{}
	for _, e := range elements["choices"] {
		entry := fmt.Sprintf("%d=%x", binary.NativeEndian.Uint32(e.Key[4:]), e.Val)
		pools[string(e.Key[:4])] = append(pools[string(e.Key[:4])], entry)
	}
	for _, pool := range pools {
		slices.Sort(pool)
		found["choices"] = append(found["choices"], fmt.Sprint(pool))
	}
	for name, all := range elements {
		for _, e := range all {
			switch {
			case strings.Contains(name, "pools"):
				found[name] = append(found[name], fmt.Sprintf("%x %v", e.Key, pools[string(e.Val)]))
			case name != "choices":
				found[name] = append(found[name], fmt.Sprintf("%x %x", e.Key, e.Val))
			}
		}
		slices.Sort(found[name])
	}
	rules, err := conn.GetRules(table, &library.Chain{Name: chainClusterSource})
	must(t, err)
	for _, rule := range rules {
		found[chainClusterSource] = append(found[chainClusterSource], string(rule.UserData))
	}
	return found
}

func generation(t testing.TB, table *Table) uint32 {
	t.Helper()
	table.mu.Lock()
	defer table.mu.Unlock()
	id, err := table.socket.generation()
	must(t, err)
	return id
}

// randomChange returns a change to one object, and that object's name. It picks from few values, so that they collide.
func randomChange(random *rand.Rand) (object string, change func(*Table)) {
	flip := func() bool { return random.IntN(2) == 0 }
	addr := func() netip.Addr {
		return netip.MustParseAddr(fmt.Sprint([]string{"10.0.0.", "fd00::"}[random.IntN(2)], 1+random.IntN(3)))
	}
	pool := PoolID{Port: model.PortID(random.IntN(3)), Set: model.Set(random.IntN(2))}
	at, remove, option := netip.AddrPortFrom(addr(), uint16(80+random.IntN(2))), random.IntN(3) == 0, flip()
	switch random.IntN(7) {
	case 0:
		detectors := []model.PodDetector{{}, {Bridge: "cni0"}, {Ranges: []netip.Prefix{netlab.Only(addr())}}}
		node := Node{MasqueradeAll: remove, Pods: detectors[random.IntN(3)]}
		node.NodePortAddresses = []netip.Addr{addr(), addr()}
		return "node", func(t *Table) { t.SetNode(node) }
	case 1, 2:
		number := 1 + random.Uint32N(6)
		if remove {
			return fmt.Sprint(number), func(t *Table) { t.DeleteEndpoint(number) }
		}
		return fmt.Sprint(number), func(t *Table) { t.SetEndpoint(number, at, option) }
	case 3, 4:
		numbers, refuse := make([]uint32, random.IntN(5)), random.IntN(5) == 0
		for i := range numbers {
			numbers[i] = 1 + random.Uint32N(6)
		}
		if remove {
			return fmt.Sprint(pool), func(t *Table) { t.DeletePool(pool) }
		}
		return fmt.Sprint(pool), func(t *Table) { t.SetPool(pool, numbers, refuse) }
	}
	frontend := Frontend{Kind: model.FrontendKind(random.IntN(4)), ExternalLocal: option, Pool: pool}
	if frontend.Kind == model.NodePort {
		at = netip.AddrPortFrom(model.FamilyOf(at.Addr()).Unspecified(), at.Port())
	}
	protocol := []model.Protocol{model.TCP, model.UDP}[random.IntN(2)]
	if remove {
		return fmt.Sprint(protocol, at), func(t *Table) { t.DeleteFrontend(protocol, at) }
	}
	return fmt.Sprint(protocol, at), func(t *Table) { t.SetFrontend(protocol, at, frontend) }
}

func TestChangesLeaveWhatAReplacementWould(t *testing.T) {
	for seed := range uint64(4) {
		random := rand.New(rand.NewPCG(seed, 0))
		changedNS, replacedNS := namespace(t, "changed"), namespace(t, "replaced")
		changed, replaced := openIn(t, changedNS), openIn(t, replacedNS)
		must(t, changed.Commit())
		latest := map[string]func(*Table){}
		for round := range 30 {
			for range random.IntN(20) {
				object, change := randomChange(random)
				latest[object] = change
				change(changed)
			}
			// Commit would hide a wrong difference by replacing the table.
			changes := changed.contents.changes()
			changed.contents.settle()
			must(t, changed.apply(changes))

			replaced.Reset()
			for _, change := range latest {
				change(replaced)
			}
			must(t, replaced.Commit())
			if diff := cmp.Diff(read(t, replacedNS), read(t, changedNS)); diff != "" {
				t.Fatalf("seed %d, round %d:\n%s", seed, round, diff)
			}
		}
	}
}

func nthAddr(network byte, n int) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte{network, byte(n >> 16), byte(n >> 8), byte(n)}), 80)
}

// fill sets cluster IPs that each have endpoints of their own.
func fill(table *Table, frontends, endpointsEach int) {
	numbers := make([]uint32, endpointsEach)
	for i := range frontends {
		for j := range numbers {
			n := 1 + i*endpointsEach + j
			numbers[j] = uint32(n)
			table.SetEndpoint(numbers[j], nthAddr(10, n), n%100 == 0)
		}
		pool := PoolID{Port: model.PortID(1 + i)}
		table.SetPool(pool, numbers, false)
		table.SetFrontend(model.TCP, nthAddr(11, i), Frontend{Pool: pool})
	}
}

func TestCommitWithoutADifferenceSendsNothing(t *testing.T) {
	table := openIn(t, namespace(t, "node"))
	fill(table, 10, 2)
	must(t, table.Commit())
	before := generation(t, table)
	table.DeleteEndpoint(1)
	fill(table, 10, 2)
	table.SetNode(Node{})
	must(t, table.Commit())
	if after := generation(t, table); after != before {
		t.Errorf("the ruleset went from generation %d to %d", before, after)
	}
}

func TestCommitReplacesADeletedTable(t *testing.T) {
	ns := namespace(t, "node")
	table := openIn(t, ns)
	must(t, table.Commit())
	must(t, ns.Do(Remove))
	fill(table, 50, 2)
	must(t, table.Commit())
	if got := len(read(t, ns)["endpoints-v4"]); got != 100 {
		t.Errorf("got %d endpoints, want 100", got)
	}
}

func TestSetsGrowPastTheirCapacity(t *testing.T) {
	ns := namespace(t, "node")
	table := openIn(t, ns)
	var log strings.Builder
	table.log = slog.New(slog.NewTextHandler(&log, nil))
	for _, size := range []int{0, spareCapacity, spareCapacity + 1, 3 * spareCapacity, 10 * spareCapacity} {
		fill(table, size, 1)
		must(t, table.Commit())
		// Even a full set must take a change, which is a deletion and an addition.
		table.SetEndpoint(1, nthAddr(12, 1), false)
		must(t, table.Commit())
		if got, want := len(read(t, ns)["endpoints-v4"]), max(size, 1); got != want {
			t.Errorf("got %d endpoints, want %d", got, want)
		}
	}
	if log.Len() > 0 {
		t.Errorf("the kernel refused a change:\n%s", &log)
	}
}

func TestPresentAndRemove(t *testing.T) {
	ns := namespace(t, "node")
	must(t, ns.SetSysctls("net.ipv6.conf.all.disable_ipv6=1"))
	check := func(want string) {
		t.Helper()
		must(t, ns.Do(func() error {
			table, active, err := Present()
			if got := fmt.Sprint(table, active); got != want {
				t.Errorf("present and active: got %s, want %s", got, want)
			}
			return err
		}))
	}
	table := openIn(t, ns)
	must(t, ns.Do(Remove))
	check("false false")
	must(t, table.Commit())
	check("true false")
	for _, active := range []bool{true, true, false, false, true} {
		must(t, table.SetActive(active))
		check(fmt.Sprint(true, active))
	}
	table.Close()
	check("true true")
	must(t, ns.Do(Remove))
	check("false false")
}

func TestRemoveLeavesTheNodeAsItWas(t *testing.T) {
	ns := namespace(t, "node")
	nft(t, ns, "add table ip sluice; add table inet other")
	state := func() string {
		return nft(t, ns, "list ruleset") + run(t, ns, "", "ip", "route", "show", "table", "all")
	}
	before := state()
	table := openIn(t, ns)
	fill(table, 10, 2)
	must(t, table.Commit())
	must(t, table.SetActive(true))
	must(t, ns.Do(Remove))
	if diff := cmp.Diff(before, state()); diff != "" {
		t.Error(diff)
	}
}

// atScale runs a benchmark for 10,000 Services of several sizes.
func atScale(b *testing.B, benchmark func(b *testing.B, services, endpointsEach int)) {
	for _, each := range []int{2, 10, 25} {
		b.Run(fmt.Sprint("10000x", each), func(b *testing.B) {
			b.ReportAllocs()
			benchmark(b, 10000, each)
		})
	}
}

func BenchmarkFirstCommit(b *testing.B) {
	atScale(b, func(b *testing.B, services, endpointsEach int) {
		for b.Loop() {
			b.StopTimer()
			table := openIn(b, namespace(b, "node"))
			b.StartTimer()
			fill(table, services, endpointsEach)
			must(b, table.Commit())
			// A listener in any namespace would make the next commit build an event for each element.
			table.Close()
		}
	})
}

func BenchmarkOneChangedEndpoint(b *testing.B) {
	atScale(b, func(b *testing.B, services, endpointsEach int) {
		table := openIn(b, namespace(b, "node"))
		fill(table, services, endpointsEach)
		must(b, table.Commit())
		numbers := make([]uint32, endpointsEach)
		for i := range numbers {
			numbers[i] = uint32(1 + i)
		}
		spare := uint32(MaxNumber)
		for b.Loop() {
			numbers[0], spare = spare, numbers[0]
			table.SetEndpoint(numbers[0], nthAddr(12, int(numbers[0])), false)
			table.SetPool(PoolID{Port: 1}, numbers, false)
			table.DeleteEndpoint(spare)
			must(b, table.Commit())
		}
	})
}

func BenchmarkStandingBy(b *testing.B) {
	table := openIn(b, namespace(b, "node"))
	for b.Loop() {
		must(b, table.SetActive(false))
	}
}
