package main

import (
	"fmt"
	"net/netip"
	"path/filepath"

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

var dnsQueries = workload{
	name: "dns-queries", title: "DNS queries for a Service's full name", dns: true, measures: []results.Measure{{Name: "queries/s"}},
	tool: tool{read: func(t lab.TB, output string) sample {
		return sample{[]float64{number(t, output, `Queries per second:\s+(\S+)`)}, number(t, output, `Queries completed:\s+(\d+)`)}
	}},
}

var dnsLookups = workload{
	name: "dns-lookups", title: "Lookups of an outside name by glibc with ndots:5", dns: true, measures: []results.Measure{{Name: "lookups/s"}},
	tool: tool{read: func(t lab.TB, output string) sample {
		count := number(t, output, `(\d+) lookups`)
		return sample{[]float64{count / number(t, output, `in ([\d.]+) s`)}, count}
	}},
}

var dnsContenders = []string{nftables, sluice, sluiceDirect, sluiceDNS}

// startNameServer returns the address of its Service.
func (a *arena) startNameServer(t lab.TB) netip.Addr {
	service := a.DNSService(a.Node1.AddPod(t, "coredns").StartCoreDNS(t))
	a.Apply(t, service)
	return service.ClusterIP(lab.IPv4).Addr()
}

func (r *round) measureDNS(t lab.TB) {
	r.race(t, dnsQueries, r.among(dnsContenders...), func(t lab.TB, e *entrant, seconds int) []string {
		queries := e.WriteFile(t, "queries", "kubernetes.default.svc.cluster.local A\n")
		return []string{"dnsperf", "-s", e.nameServer.String(), "-d", queries, "-l", fmt.Sprint(seconds), "-c", "8", "-q", "32"}
	})
	r.race(t, dnsLookups, r.among(dnsContenders...), func(t lab.TB, e *entrant, seconds int) []string {
		program := filepath.Join(e.Dir, "lookups")
		e.client.Exec(t, "gcc", "-O2", "-o", program, e.WriteFile(t, "lookups.c", lookups))
		settings := e.WriteFile(t, "resolv.conf", fmt.Sprintf("nameserver %s\nsearch default.svc.cluster.local svc.cluster.local cluster.local\noptions ndots:5\n", e.nameServer))
		return []string{"unshare", "--mount", "sh", "-c", fmt.Sprintf("mount --bind %s /etc/resolv.conf && exec %s www.example.com %d", settings, program, seconds)}
	})
}
