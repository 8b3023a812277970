package main

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sync/errgroup"

	"github.com/sluice-proxy/sluice/test/lab"
	"github.com/sluice-proxy/sluice/tools/bench/internal/results"
)

const (
	mebibyte = 1 << 20
	// largestDefaultTable is the flow table's size on a node with 32 CPUs or more.
	largestDefaultTable = "--max-flows=1048576"
)

func addMemoryTable(r *results.Results) *results.Table {
	var measures []results.Measure
	for _, name := range []string{"all MiB", "daemon MiB", "maps MiB", "conntrack MiB"} {
		measures = append(measures, results.Measure{Name: name, LowerIsBetter: true})
	}
	table := r.AddTable("memory", "Memory at 10,000 Services and 100,000 flows, with the flow table of a 64-CPU node",
		legacy, measures...)
	r.Targets = append(r.Targets, results.Target{
		Title: "Memory with 100,000 flows", Table: table.Name, Contender: sluice, Against: legacy, AtLeast: 1.25,
	})
	return table
}

const manyFlows = 100_000

// makeManyFlows makes UDP flows, each with an answer. They last as long as t.
func (a *arena) makeManyFlows(t lab.TB) {
	const clients, firstPort = 4, 2000
	flush := func() error { return netlink.ConntrackTableFlush(netlink.ConntrackTable) }
	lab.Must(t, a.Node1.Do(flush))
	// The next contender would have to go through these entries as it starts.
	t.Cleanup(func() { lab.Must(t, a.Node1.Do(flush)) })
	// No entry may expire while the others are made.
	lab.Must(t, a.Node1.SetSysctls("net.netfilter.nf_conntrack_udp_timeout=120"))
	to := a.services[echoPort].ClusterIP(lab.IPv4)
	var making errgroup.Group
	for _, client := range a.crowd(t, clients) {
		making.Go(func() error { return askFromEachPort(client, to, firstPort, manyFlows/clients) })
	}
	lab.Must(t, making.Wait())
}

// timeListing returns how long `sluice flows` takes to print the many flows.
func (a *arena) timeListing(t lab.TB, binary string) sample {
	began := time.Now()
	text := a.Node1.Exec(t, binary, "flows", "--state-dir="+a.Node1.StateDir, "--bpffs="+a.Node1.BPFFS)
	took := time.Since(began)
	if lines := strings.Count(text, "\n"); lines < manyFlows {
		t.Fatalf("sluice flows printed only %d lines", lines)
	}
	return sample{values: []float64{took.Seconds()}}
}

// measureMemory returns the values of the memory table.
func (a *arena) measureMemory(t lab.TB, daemon *lab.Process) sample {
	entries := number(t, a.Node1.Exec(t, "cat", "/proc/sys/net/netfilter/nf_conntrack_count"), `(\d+)`)
	// This leaves out an entry's extensions, which are the same under both proxies.
	entrySize := number(t, strings.Join(readFields(t, "/proc/slabinfo"), " "), ` nf_conntrack \d+ \d+ (\d+)`)
	process, maps, conntrack := float64(daemon.Memory(t))/mebibyte, mapMemory(t, daemon)/mebibyte,
		entries*entrySize/mebibyte
	return sample{values: []float64{process + maps + conntrack, process, maps, conntrack}}
}

// crowd returns more clients, which last as long as t.
func (a *arena) crowd(t lab.TB, size int) (clients []*lab.Host) {
	for i := range size {
		client := a.Node1.AddPod(t, fmt.Sprint("crowd-", i))
		client.Await(t, lab.UDP, a.services[echoPort].ClusterIP(lab.IPv4))
		clients = append(clients, client.Host)
	}
	return clients
}

func askFromEachPort(client *lab.Host, to netip.AddrPort, first, count uint16) error {
	for port := first; port < first+count; port++ {
		conn, err := client.DialFrom(lab.UDP, netip.AddrPortFrom(client.IPv4, port), to, 5*time.Second)
		if err != nil {
			return err
		}
		_, err = conn.Ask()
		_ = conn.Close()
		if err != nil {
			return err
		}
	}
	return nil
}

// mapMemory adds up what the kernel says that the process's eBPF maps take.
func mapMemory(t lab.TB, p *lab.Process) (total float64) {
	files, err := filepath.Glob(fmt.Sprintf("/proc/%d/fdinfo/*", p.PID()))
	lab.Must(t, err)
	counted := map[string]bool{}
	for _, file := range files {
		text, _ := os.ReadFile(file) // it may have been closed since
		if info := string(text); strings.Contains(info, "map_id:") && !counted[find(t, info, `map_id:\s+(\d+)`)] {
			counted[find(t, info, `map_id:\s+(\d+)`)] = true
			total += number(t, info, `memlock:\s+(\d+)`)
		}
	}
	return total
}
