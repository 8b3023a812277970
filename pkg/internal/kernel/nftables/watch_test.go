package nftables

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/sluice-proxy/sluice/internal/model"
)

// repairs receives a value for each time that Watch has restored something.
type repairs chan struct{}

// watch runs Watch until the test ends.
func watch(t testing.TB, table *Table) repairs {
	ctx, cancel := context.WithCancel(t.Context())
	restored, done := make(repairs, 100), make(chan error)
	go func() { done <- table.Watch(ctx, func() { restored <- struct{}{} }) }()
	t.Cleanup(func() {
		cancel()
		must(t, <-done)
	})
	return restored
}

func (r repairs) await(t testing.TB) {
	t.Helper()
	select {
	case <-r:
	case <-time.After(patience):
		t.Fatal("nothing was restored")
	}
}

func (r repairs) expectNone(t testing.TB) {
	t.Helper()
	select {
	case <-r:
		t.Error("Watch restored something for no reason")
	case <-time.After(2 * checkInterval):
	}
}

func TestWatchUndoesDamage(t *testing.T) {
	eachFamily(t, func(r *rig) {
		restored, want := watch(r, r.table), read(r, r.node)
		for _, damage := range []string{
			"flush ruleset",
			"flush table inet sluice",
			"flush map inet sluice choices",
			"delete element inet sluice protocols { udp }",
			"insert rule inet sluice prerouting drop",
			"add table inet sluice { flags dormant; }",
		} {
			r.Log(damage)
			nft(r, r.node, damage)
			restored.await(r)
			if diff := cmp.Diff(want, read(r, r.node)); diff != "" {
				r.Error(diff)
			}
			r.expect(r.pod, r.clusterIP, 0, "remote")
			r.expect(r.node, r.nodePort, 0, "remote masqueraded")
		}
		restored.expectNone(r)
	})
}

func TestConnectionOutlivesAFlush(t *testing.T) {
	eachFamily(t, func(r *rig) {
		restored := watch(r, r.table)
		conn, err := r.dial(r.pod, "tcp", r.clusterIP, 0, patience)
		must(r, err)
		_, err = conn.Ask()
		must(r, err)
		nft(r, r.node, "flush ruleset")
		restored.await(r)
		_, err = conn.Ask()
		must(r, err)
	})
}

func TestWatchRestoresTheMarkersOnlyWhileActive(t *testing.T) {
	eachFamily(t, func(r *rig) {
		restored := watch(r, r.table)
		must(r, r.node.Netlink().RouteDel(markerOf(r.family).route()))
		restored.await(r)
		r.expect(r.pod, r.clusterIP, 0, "remote")

		must(r, r.table.SetActive(false))
		restored.expectNone(r)
		r.expect(r.pod, r.clusterIP, 0, "silence")
	})
}

func TestWatchIgnoresOtherTablesAndItsOwnCommits(t *testing.T) {
	ns := namespace(t, "node")
	table := openIn(t, ns)
	restored := watch(t, table)
	for _, services := range []int{1, 2, maxAnnounced, 2 * maxAnnounced} {
		fill(table, services, 2)
		must(t, table.Commit())
	}
	nft(t, ns, "add table inet other; add table ip sluice; add chain ip sluice c")
	run(t, ns, "", "iptables-nft", "-A", "FORWARD", "-j", "ACCEPT")
	restored.expectNone(t)
}

// A large transaction is sent without listening to events, and the flush comes before Watch starts.
func TestWatchRestoresALargeTableAsOfTheLastCommit(t *testing.T) {
	ns := namespace(t, "node")
	table := openIn(t, ns)
	fill(table, maxAnnounced, 2)
	must(t, table.Commit())
	want := read(t, ns)
	table.DeleteEndpoint(1)
	table.SetFrontend(model.UDP, nthAddr(12, 1), Frontend{})
	nft(t, ns, "flush ruleset")
	watch(t, table).await(t)
	if diff := cmp.Diff(want, read(t, ns)); diff != "" {
		t.Error(diff)
	}
	must(t, table.Commit())
	if got := len(read(t, ns)["endpoints-v4"]); got != 2*maxAnnounced-1 {
		t.Errorf("got %d endpoints after the next commit, want one less than %d", got, 2*maxAnnounced)
	}
}

func TestWatchLeavesTheTableAloneAfterAReset(t *testing.T) {
	ns := namespace(t, "node")
	table := openIn(t, ns)
	must(t, table.Commit())
	restored := watch(t, table)
	table.Reset()
	nft(t, ns, "flush ruleset")
	restored.expectNone(t)
}

func TestFlushIsNoticedWithoutEvents(t *testing.T) {
	for _, damage := range []string{"flush ruleset", "flush chain inet sluice draw", "flush map inet sluice choices"} {
		ns := namespace(t, "node")
		table := openIn(t, ns)
		fill(table, 10, 2)
		must(t, table.Commit())
		must(t, table.checkNotFlushed())
		nft(t, ns, damage)
		err := table.checkNotFlushed()
		if !errors.Is(err, errDisturbed) {
			t.Errorf("after %q: got %v, want %v", damage, err, errDisturbed)
		}
	}
}

// BenchmarkRestore times a deletion of the table by another program, until the table is back.
func BenchmarkRestore(b *testing.B) {
	atScale(b, func(b *testing.B, services, endpointsEach int) {
		ns := namespace(b, "node")
		table := openIn(b, ns)
		fill(table, services, endpointsEach)
		must(b, table.Commit())
		restored := watch(b, table)
		for b.Loop() {
			b.StopTimer()
			other := openIn(b, ns)
			flush := newTransaction()
			flush.deleteTable()
			b.StartTimer()
			must(b, other.socket.commit(flush))
			restored.await(b)
		}
	})
}
