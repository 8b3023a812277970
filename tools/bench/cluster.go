package main

import (
	"cmp"
	_ "embed"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"strings"

	"github.com/sluice-proxy/sluice/test/lab"
	"github.com/sluice-proxy/sluice/tools/bench/internal/results"
)

//go:embed cluster.yaml
var clusterManifest string

const clusterNamespace = "sluice-bench"

func kubectl(t lab.TB, input string, args ...string) string {
	command := exec.Command(lab.Program(t, "kubectl"),
		append([]string{"--kubeconfig=" + *kubeconfig, "--namespace=" + clusterNamespace}, args...)...)
	command.Stdin, command.Stderr = strings.NewReader(input), os.Stderr
	printed, err := command.Output()
	if err != nil {
		t.Fatalf("kubectl %s: %v\n%s", strings.Join(args, " "), err, printed)
	}
	return string(printed)
}

// measureCluster compares a Service with its pod's own address, under whichever
// proxy the cluster has. The namespace that it makes goes when it ends.
func measureCluster(t lab.TB, r *results.Results) {
	kubectl(t, "", "create", "namespace", clusterNamespace)
	t.Cleanup(func() {
		kubectl(t, "", "delete", "pods,services", "--all")
		kubectl(t, "", "delete", "namespace", clusterNamespace, "--wait=false")
	})
	kubectl(t, "", "create", "configmap", "web", "--from-literal=web.cfg="+webServer)
	progress("cluster: starting the pods")
	kubectl(t, strings.ReplaceAll(clusterManifest, "IMAGE", cmp.Or(*image, "debian:12")), "apply", "--filename=-")
	kubectl(t, "", "wait", "pod/client", "pod/server", "--for=condition=Ready", "--timeout=10m")
	inClient := func(command ...string) string {
		return kubectl(t, "", append([]string{"exec", "client", "--"}, command...)...)
	}
	r.Machine.Describe(func(path string) string { return inClient("cat", path) },
		int(number(t, inClient("nproc"), `(\d+)`)))
	ways := [][2]string{
		{noProxy, kubectl(t, "", "get", "pod/server", "--output=jsonpath={.status.podIP}")},
		{"the Service", kubectl(t, "", "get", "service/server", "--output=jsonpath={.spec.clusterIP}")},
	}
	for _, w := range workloads {
		if !tables.MatchString(w.name) {
			continue
		}
		table := r.AddTable(w.name, w.title, noProxy, w.measures...)
		for i := range *rounds * len(ways) {
			round := i / len(ways)
			way := ways[(i+round)%len(ways)]
			progress("cluster: %s, round %d of %d: %s", w.name, round+1, *rounds, way[0])
			addr, err := netip.ParseAddr(way[1])
			if err != nil {
				lab.Must(t, fmt.Errorf("the address of %s: %w", way[0], err))
			}
			output := inClient(w.command(netip.AddrPortFrom(addr, uint16(w.port)), *seconds)...)
			table.Add(results.Run{Contender: way[0], Round: round, Values: w.read(t, output).named(table)})
		}
	}
}
