package main

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/test/lab"
)

const echoPort = 7007

// arena is a cluster for one contender alone, which thus meets nothing that another has left.
type arena struct {
	*lab.Lab
	path     path
	client   *lab.Host
	server   *lab.Pod
	services map[int]*lab.Service
	servers  map[int]*lab.Process
}

func newArena(t lab.TB, way path, apiServer bool) *arena {
	a := &arena{
		Lab: lab.New(t, lab.Options{APIServer: apiServer, VXLAN: way.acrossNodes}), path: way,
		services: map[int]*lab.Service{},
	}
	client, serverNode := a.Node1.AddPod(t, "client"), a.Node1
	if way.acrossNodes {
		serverNode = a.Node2
	}
	a.client, a.server = client.Host, serverNode.AddPod(t, "server")
	if way.policy {
		a.Node1.Nft(t, policyRules(client, a.server))
	}
	a.servers = map[int]*lab.Process{
		httpPort:     a.server.Spawn(t, "haproxy", "-f", a.WriteFile(t, "web.cfg", webServer)),
		iperfPort:    a.server.Spawn(t, "iperf3", "--server"),
		sockperfPort: a.server.Spawn(t, "sockperf", "server", "-i", a.server.IPv4.String(), "-p", fmt.Sprint(sockperfPort)),
	}
	a.server.Serve(t, echoPort)
	lab.Eventually(t, "the web server", func() error {
		_, err := a.client.Get("http://" + a.server.At(lab.IPv4, httpPort).String())
		return err
	})
	for _, port := range []int{httpPort, iperfPort, sockperfPort, echoPort} {
		a.services[port] = a.Service(fmt.Sprint("port-", port), a.server.Endpoint(port))
		if way.fromOutside {
			a.services[port].WithNodePort()
		}
		a.Apply(t, a.services[port])
	}
	if way.fromOutside {
		a.client = a.Outside
	}
	return a
}

// run runs a load tool at the client, by itself, and returns what it prints.
func (a *arena) run(t lab.TB, command []string) string {
	return a.client.Exec(t, command[0], command[1:]...)
}

// onOneCPU returns what to put before a command, so that it shares a CPU with the port's server until t ends.
func (a *arena) onOneCPU(t lab.TB, port int) []string {
	var all, one unix.CPUSet
	lab.Must(t, unix.SchedGetaffinity(0, &all))
	cpu := 0
	for !all.IsSet(cpu) {
		cpu++
	}
	one.Set(cpu)
	lab.Must(t, unix.SchedSetaffinity(a.servers[port].PID(), &one))
	t.Cleanup(func() { lab.Must(t, unix.SchedSetaffinity(a.servers[port].PID(), &all)) })
	return []string{"taskset", "--cpu-list", strconv.Itoa(cpu)}
}

func readFields(t lab.TB, path string) []string {
	text, err := os.ReadFile(path)
	lab.Must(t, err)
	return strings.Fields(string(text))
}

func sumFields(fields []string, indexes ...int) (sum float64) {
	for _, i := range indexes {
		value, _ := strconv.ParseFloat(fields[i], 64)
		sum += value
	}
	return sum
}

const microsecondsPerTick = 1e4

// busyMicroseconds is the machine's CPU time so far: user, nice, system, irq and softirq.
func busyMicroseconds(t lab.TB) float64 {
	return microsecondsPerTick * sumFields(readFields(t, "/proc/stat"), 1, 2, 3, 6, 7)
}

// kibibytes reads one line of a file such as /proc/meminfo.
func kibibytes(t lab.TB, path, name string) float64 {
	return number(t, strings.Join(readFields(t, path), " "), name+`: (\d+)`)
}
