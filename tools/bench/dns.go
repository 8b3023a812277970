package main

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"strings"

	"github.com/sluice-proxy/sluice/internal/netlab"
	"github.com/sluice-proxy/sluice/test/lab"
	"github.com/sluice-proxy/sluice/tools/bench/internal/results"
)

// lookups counts the calls of getaddrinfo that fit into some seconds.
const lookups = `#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
static double now(void) { struct timespec t; clock_gettime(CLOCK_MONOTONIC, &t); return t.tv_sec + t.tv_nsec / 1e9; }
int main(int argc, char **argv) {
	struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *found;
	int count = 0;
	double began = now();
	for (; now() < began + atoi(argv[2]); count++) {
		if (getaddrinfo(argv[1], NULL, &hints, &found)) return 1;
		freeaddrinfo(found);
	}
	return printf("%d lookups in %f s\n", count, now() - began) < 0;
}
`

const (
	noCache   = "sluice --dns-cache=false"
	nodeLocal = "kube-proxy nftables and a CoreDNS cache on the node"
)

var dnsContenders = []contender{
	{name: nftables, mode: lab.NFTables},
	{name: nodeLocal, mode: lab.NFTables},
	{name: sluice, flags: []string{"--default-lane=auto"}},
	{name: noCache, flags: []string{"--dns-cache=false"}},
}

// dnsWorkload is one table of the DNS suite.
type dnsWorkload struct {
	workload
	// start returns the command that asks the entrant's name server.
	start func(t lab.TB, e *entrant, seconds int) []string
	// repeats is true if a cache can answer.
	repeats bool
}

var dnsWorkloads = []dnsWorkload{
	glibc("dns-outside", "Lookups of an outside name by glibc with ndots:5", "www.example.com"),
	glibc("dns-service", "Lookups of a Service by glibc", "kubernetes"),
	dnsperf("dns-repeated", "dnsperf, 100 names over and over", 100, 3),
	dnsperf("dns-new", "dnsperf, every name new", 1_000_000, 0.85),
}

func glibc(name, title, host string) dnsWorkload {
	w := dnsWorkload{
		workload: workload{name: name, title: title, target: 5, measures: []results.Measure{{Name: "lookups/s"}}},
		repeats:  true,
	}
	w.read = func(t lab.TB, output string) sample {
		count := number(t, output, `(\d+) lookups`)
		return sample{[]float64{count / number(t, output, `in ([\d.]+) s`)}, count}
	}
	w.start = func(t lab.TB, e *entrant, seconds int) []string {
		const search = "search default.svc.cluster.local svc.cluster.local cluster.local\noptions ndots:5\n"
		program, settings := filepath.Join(e.Dir, "lookups"),
			e.WriteFile(t, "resolv.conf", fmt.Sprintln("nameserver", e.nameServer)+search)
		e.client.Exec(t, "gcc", "-O2", "-o", program, e.WriteFile(t, "lookups.c", lookups))
		script := fmt.Sprintf("mount --bind %s /etc/resolv.conf && exec %s %s %d", settings, program, host, seconds)
		return []string{"unshare", "--mount", "sh", "-c", script}
	}
	return w
}

func dnsperf(name, title string, names int, target float64) dnsWorkload {
	w := dnsWorkload{
		workload: workload{name: name, title: title, target: target, measures: []results.Measure{{Name: "queries/s"}}},
		repeats:  target > 1,
	}
	w.read = func(t lab.TB, output string) sample {
		return sample{[]float64{number(t, output, `Queries per second:\s+(\S+)`)}, number(t, output, `NOERROR (\d+) \(100`)}
	}
	w.start = func(t lab.TB, e *entrant, seconds int) []string {
		var queries []byte
		for i := range names {
			queries = fmt.Appendf(queries, "%s-%d.example.com A\n", name, i)
		}
		file := e.WriteFile(t, "queries", string(queries))
		return []string{
			"dnsperf", "-s", e.nameServer.String(), "-d", file, "-l", fmt.Sprint(seconds), "-c", "8", "-q", "32",
		}
	}
	return w
}

func measureDNS(t lab.TB, r *results.Results) {
	noteVersions(t, r)
	all := map[string]*results.Table{}
	for _, w := range dnsWorkloads {
		if !tables.MatchString(w.name) {
			continue
		}
		all[w.name] = r.AddTable(w.name, w.title, nftables, append(w.measures, cpuMeasure)...)
		target := results.Target{Title: w.title, Table: w.name, Contender: sluice, Against: nftables, AtLeast: w.target}
		r.Targets = append(r.Targets, target)
		if w.repeats {
			target.Against, target.AtLeast = nodeLocal, 1
			r.Targets = append(r.Targets, target)
		}
	}
	order := choose(dnsContenders)
	playRounds(t, r, order, func(t lab.TB, number int) {
		round := &round{number: number, tables: all}
		for _, c := range order {
			round.entrants = append(round.entrants, c.enterWithDNS(t))
		}
		for _, w := range dnsWorkloads {
			round.race(t, w.workload, round.entrants, w.start)
		}
	})
}

// The cluster's CoreDNS caches as kubeadm's does, and has every name under example.com itself.
const (
	outsideZone = `$TTL 60
.              SOA   ns.example.com. admin.example.com. 1 60 60 60 60
example.com.   TXT   "a wildcard needs its parent"
*.example.com. A     203.0.113.1
*.example.com. AAAA  2001:db8:f::1
`
	clusterCorefile = `cluster.local {
	kubernetes {
		kubeconfig %s %s
		ttl 30
	}
	cache 30
}
. {
	file %s
	cache 30
}
`
	// This follows the Corefile of NodeLocal DNSCache, for a cluster whose own CoreDNS has the outside names too.
	nodeCorefile = `cluster.local {
	bind %[1]s
	cache {
		success 9984 30
		denial 9984 5
	}
	forward . %[2]s {
		force_tcp
	}
}
. {
	bind %[1]s
	cache 30
	forward . %[2]s
}
`
	untracked = `table ip nodelocal {
	chain in { type filter hook prerouting priority raw; ip daddr %[1]s th dport 53 notrack; }
	chain out { type filter hook output priority raw; ip saddr %[1]s th sport 53 notrack; }
}`
)

// enterWithDNS leaves the API server running, since sluice caches no Service's name while its watch is broken.
func (c contender) enterWithDNS(t lab.TB) *entrant {
	e := &entrant{contender: c, arena: newArena(t, withinNode, true)}
	pod := e.Node1.AddPod(t, "coredns")
	corefile := fmt.Sprintf(clusterCorefile, e.API.Kubeconfig(lab.AdminUser), lab.KubeContext,
		e.WriteFile(t, "zone", outsideZone))
	pod.Spawn(t, "coredns", "-conf", e.WriteFile(t, "Corefile", corefile))
	service := e.DNSService(pod.Endpoint(53))
	e.Apply(t, service)
	e.nameServer = service.ClusterIP(lab.IPv4).Addr()
	e.proxy = c.start(t, e.arena, e.Node1)
	e.awaitNameServer(t)
	if c.name == nodeLocal {
		upstream, local := e.nameServer, netip.MustParseAddr("169.254.20.10")
		lab.Must(t, e.Node1.AddBridge("nodelocaldns", 0, netlab.Only(local)))
		e.Node1.Nft(t, fmt.Sprintf(untracked, local))
		e.Node1.Spawn(t, "coredns", "-conf", e.WriteFile(t, "node.Corefile", fmt.Sprintf(nodeCorefile, local, upstream)))
		e.nameServer = local
		e.awaitNameServer(t)
	}
	return e
}

func (e *entrant) awaitNameServer(t lab.TB) {
	lab.Eventually(t, "the name server", func() error {
		answer := e.client.TryExec(t, nil, "dig", "+short", "+tries=1", "+time=1", "@"+e.nameServer.String(),
			"kubernetes.default.svc.cluster.local")
		if !strings.HasPrefix(answer.Stdout, lab.ServiceNetwork.Nth(1).IPv4.String()) {
			return fmt.Errorf("dig: %s", answer)
		}
		return nil
	})
}
