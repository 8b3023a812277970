// Command bench measures sluice beside kube-proxy and HAProxy, in namespaces of
// its own. docs/performance.md describes the method.
package main

import (
	"cmp"
	"flag"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/sluice-proxy/sluice/internal/netlab"
	"github.com/sluice-proxy/sluice/internal/released"
	"github.com/sluice-proxy/sluice/test/lab"
	"github.com/sluice-proxy/sluice/tools/bench/internal/results"
)

var (
	suiteNames = flag.String("suites", "traffic,paths,dns,balancing,scale", "the suites to run")
	tables     = pattern("tables", "run only the tables whose names match this `regexp`")
	only       = pattern("contenders", "run only the contenders whose names match this `regexp`")
	rounds     = flag.Int("rounds", 3, "how many times to measure everything")
	seconds    = flag.Int("seconds", 2, "how long each contender gets of each workload")
	ratesOnly  = flag.Bool("rates-only", false, "leave out the runs that measure latency")
	rival      = flag.String("rival", firstRelease,
		"the `path` of another build of sluice to run beside this one, or empty for none")
	quick = flag.Bool("quick", false,
		"compare sluice with kube-proxy on round trips, bulk and new connections, in about a minute")
	output     = flag.String("output", "bench-results", "the `directory` for JSON, tables and charts")
	publish    = flag.String("publish", "", "also put the figures into this Markdown `page`")
	kubeconfig = flag.String("kubeconfig", "",
		"measure whatever proxy this cluster has, between pods that the benchmark starts")
	image = flag.String("image", "",
		"with -kubeconfig: an image with haproxy, wrk, iperf3 and sockperf; by default they are installed "+
			"into Debian's")
)

func pattern(name, usage string) *regexp.Regexp {
	everything := regexp.MustCompile("")
	flag.TextVar(everything, name, regexp.MustCompile(""), usage)
	return everything
}

var suites = map[string]func(lab.TB, *results.Results){
	"traffic": measureTraffic, "paths": measurePaths, "dns": measureDNS, "balancing": measureBalancing,
	"scale": measureScale, "cluster": measureCluster,
}

func main() {
	flag.Parse()
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run() error {
	if *quick {
		*suiteNames, *rounds, *ratesOnly, *rival = "traffic", 2, true, ""
		tables, only = regexp.MustCompile("^(round-trips-1|bulk|connections)$"),
			regexp.MustCompile("^(kube-proxy nftables|sluice|sluice direct)$")
	}
	if *kubeconfig != "" {
		*suiteNames = "cluster"
	} else if err := isolate(); err != nil {
		return err
	}
	for name := range strings.SplitSeq(*suiteNames, ",") {
		if err := runSuite(name); err != nil {
			return err
		}
	}
	return nil
}

// firstRelease stands for that commit's build in -rival.
const firstRelease = "first-release"

var rivalName, rivalPath = "rival", ""

// isolate builds the rival first, because that may need the network.
func isolate() (err error) {
	rivalPath = *rival
	if *rival == firstRelease {
		rivalName = "first release"
		if rivalPath, err = released.Binary(); err != nil {
			return err
		}
	}
	return netlab.Isolate()
}

func runSuite(name string) error {
	measure := suites[name]
	if measure == nil {
		return fmt.Errorf("-suites: %q is not one of %v", name, slices.Sorted(maps.Keys(suites)))
	}
	r := &results.Results{Suite: name, Machine: results.ThisMachine(os.Args[1:]), Commands: map[string]string{}}
	failure := lab.Run(os.Stderr, func(t lab.TB) { measure(t, r) })
	if err := cmp.Or(r.Write(*output), failure); err != nil {
		return err
	}
	fmt.Println(r.Markdown())
	if faults := r.Faults(); len(faults) > 0 {
		return fmt.Errorf("some runs do not count:\n%s", strings.Join(faults, "\n"))
	}
	if *publish != "" {
		return r.Publish(*publish)
	}
	return nil
}

var began = time.Now()

func progress(format string, args ...any) {
	fmt.Fprintf(os.Stderr, "%6s  %s\n", time.Since(began).Round(time.Second), fmt.Sprintf(format, args...))
}

// scoped runs f with a TB of its own, so that what f starts ends when it returns.
func scoped(t lab.TB, f func(lab.TB)) { lab.Must(t, lab.Run(os.Stderr, f)) }
