package main

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/sluice-proxy/sluice/test/lab"
	"github.com/sluice-proxy/sluice/tools/bench/internal/results"
)

// The servers' ports, which their Services have too.
const (
	httpPort     = 8080
	iperfPort    = 5201
	sockperfPort = 11111
)

// webServer is HAProxy's configuration for answering every request by itself.
var webServer = fmt.Sprintf(`global
	nbthread 1
	maxconn 4000
defaults
	mode http
	timeout client 1m
	timeout connect 5s
	timeout server 1m
frontend web
	bind :::%d v4v6
	http-request return status 200 content-type text/plain string ok
`, httpPort)

// sample holds one run's values, in the order of its table's measures.
type sample struct {
	values []float64
	// operations is what the CPU time is divided by.
	operations float64
}

// tool is a way to use a load tool.
type tool struct {
	command func(to netip.AddrPort, seconds int) []string
	// read takes a rate from what the tool printed, and then any latencies.
	read func(t lab.TB, output string) sample
}

// workload is one table of the traffic suite that any cluster can run.
type workload struct {
	tool
	name, title string
	port        int
	udp         bool
	// short is true when its flows end before they could be handed off.
	short bool
	// target is what sluice should reach against kube-proxy, between pods of one node.
	target float64
	// oneCPU makes the peers share a CPU. With one packet in flight, the time that
	// a second CPU takes to wake would drown out all else.
	oneCPU   bool
	measures []results.Measure
}

func rateAndLatency(rate string) []results.Measure {
	return []results.Measure{{Name: rate}, {Name: "p50 µs", LowerIsBetter: true}, {Name: "p99 µs", LowerIsBetter: true}}
}

var (
	roundTrips     = rateAndLatency("round trips/s")
	newConnections = wrk(16, "-H", "Connection: close")
)

var workloads = []workload{
	{
		name: "round-trips-1", target: 1.15, oneCPU: true, title: "TCP round trips, 1 connection", port: httpPort,
		measures: roundTrips, tool: wrk(1),
	},
	{
		name: "round-trips-32", target: 1.15, title: "TCP round trips, 32 connections", port: httpPort,
		measures: roundTrips, tool: wrk(32),
	},
	{
		name: "bulk", target: 1.05, title: "TCP bulk, 1 connection", port: iperfPort,
		measures: []results.Measure{{Name: "Gbit/s"}}, tool: iperf(megabyte, 8e-3),
	},
	{
		name: "udp-round-trips", target: 1.15, oneCPU: true, title: "UDP round trips", port: sockperfPort, udp: true,
		measures: roundTrips, tool: pingPong,
	},
	{name: "udp-packets", target: 1, oneCPU: true, title: "UDP packets of 64 bytes, as received", port: iperfPort,
		udp:      true,
		measures: []results.Measure{{Name: "packets/s"}}, tool: iperf(64, 1, "--udp", "--bitrate=0", "--length=64")},
	// It comes last, since it leaves sockets and conntrack entries behind.
	{
		name: "connections", target: 0.97, title: "New TCP connections, 16 at a time", port: httpPort, short: true,
		measures: rateAndLatency("connections/s"), tool: newConnections,
	},
}

func find(t lab.TB, output, pattern string) string {
	match := regexp.MustCompile(pattern).FindStringSubmatch(output)
	if match == nil {
		t.Fatalf("no %q in:\n%s", pattern, output)
		return ""
	}
	return match[1]
}

func number(t lab.TB, output, pattern string) float64 {
	value, err := strconv.ParseFloat(find(t, output, pattern), 64)
	lab.Must(t, err)
	return value
}

func wrk(connections int, flags ...string) tool {
	return tool{
		command: func(to netip.AddrPort, seconds int) []string {
			return append([]string{"wrk", "--latency", "-t1", fmt.Sprint("-c", connections), fmt.Sprint("-d", seconds),
				"http://" + to.String()}, flags...)
		},
		read: func(t lab.TB, output string) sample {
			if strings.Contains(output, "Socket errors") || strings.Contains(output, "Non-2xx") {
				t.Fatalf("requests failed:\n%s", output)
			}
			percentile := func(which string) float64 {
				latency, err := time.ParseDuration(find(t, output, `\s`+which+`%\s+(\S+)`))
				lab.Must(t, err)
				return float64(latency) / float64(time.Microsecond)
			}
			return sample{
				[]float64{number(t, output, `Requests/sec:\s+(\S+)`), percentile("50"), percentile("99")},
				number(t, output, `(\d+) requests in`),
			}
		},
	}
}

const megabyte = 1e6

// iperf counts an operation for each size bytes received, and scales their rate to the table's unit.
func iperf(size, scale float64, flags ...string) tool {
	return tool{
		command: func(to netip.AddrPort, seconds int) []string {
			return append([]string{"iperf3", "--json", "-c", to.Addr().String(), fmt.Sprint("-p", to.Port()),
				fmt.Sprint("-t", seconds)}, flags...)
		},
		read: func(t lab.TB, output string) sample {
			var report struct {
				End struct {
					Received struct{ Bytes, Seconds float64 } `json:"sum_received"`
				}
			}
			if err := json.Unmarshal([]byte(output), &report); err != nil || report.End.Received.Bytes == 0 {
				t.Fatalf("iperf3 received nothing: %v\n%s", err, output)
			}
			operations := report.End.Received.Bytes / size
			return sample{[]float64{scale * operations / report.End.Received.Seconds}, operations}
		},
	}
}

var pingPong = tool{
	command: func(to netip.AddrPort, seconds int) []string {
		return []string{
			"sockperf", "ping-pong", "--full-rtt", "-i", to.Addr().String(), "-p", fmt.Sprint(to.Port()), "-t",
			fmt.Sprint(seconds),
		}
	},
	read: func(t lab.TB, output string) sample {
		received := number(t, output, `Total Run.*ReceivedMessages=(\d+)`)
		return sample{[]float64{
			received / number(t, output, `Total Run.*RunTime=([\d.]+)`),
			number(t, output, `percentile 50.000 =\s+([\d.]+)`), number(t, output, `percentile 99.000 =\s+([\d.]+)`),
		}, received}
	},
}

func (s sample) named(table *results.Table) map[string]float64 {
	values := map[string]float64{}
	for i, value := range s.values {
		values[table.Measures[i].Name] = value
	}
	return values
}
