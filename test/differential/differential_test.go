package differential

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"

	"github.com/sluice-proxy/sluice/test/lab"
)

var (
	randomCount = flag.Int("random", 6, "how many random Services to compare, up to 800")
	firstSeed   = flag.Uint64("seed", 1, "the seed of the first random Service, and of the first firewall")
	control     = flag.Bool("control", false, "put a second kube-proxy in sluice's place, to test the test")
)

var lanes = []string{"relay", "direct"}

// twins are the two worlds, and what kube-proxy has answered so far.
type twins struct {
	reference, subject *world
	questions          []question
	expected           []string
}

func TestSameAsKubeProxy(t *testing.T) {
	scenarios := maps.Clone(written)
	for i := range uint64(*randomCount) {
		name, scenario := randomScenario(*firstSeed + i)
		scenarios[name] = scenario
	}
	w := &twins{reference: newWorld(t, scenarios), subject: newWorld(t, scenarios)}

	t.Run("firewall", w.compareFirewalls)
	t.Run("defaults", func(t *testing.T) {
		w.startKubeProxy(t, slices.Sorted(maps.Keys(scenarios)))
		for _, lane := range lanes {
			t.Run(lane, func(t *testing.T) { w.compare(t, lane) })
		}
		t.Run("health", w.compareHealth)
	})
	for name, flags := range map[string][]string{
		"masquerade-all": {"--masquerade-all=true"},
		"ipv4-detector":  {"--cluster-cidr=" + lab.PodNetwork.IPv4.String()},
		"node-cidr":      {"--detect-local-mode=NodeCIDR"},
		"bridge":         {"--detect-local-mode=BridgeInterface", "--pod-bridge-interface=" + lab.PodBridge},
		"name-prefix":    {"--detect-local-mode=InterfaceNamePrefix", "--pod-interface-name-prefix=veth"},
	} {
		t.Run(name, func(t *testing.T) {
			w.startKubeProxy(t, []string{"basic", "external-local-elsewhere"}, flags...)
			w.compare(t, "", flags...)
		})
	}
}

// startKubeProxy also settles the questions. Each takes one protocol and family
// at random, so that the scenarios together cover all four.
func (w *twins) startKubeProxy(t *testing.T, services []string, flags ...string) {
	for _, node := range w.reference.Nodes {
		node.StartKubeProxy(t, lab.NFTables, flags...)
	}
	random := rand.New(rand.NewPCG(*firstSeed, 0))
	w.questions = nil
	for _, name := range services {
		for client := range w.reference.clients {
			frontends := w.reference.frontends(w.reference.services[name], lab.Families[random.IntN(2)])
			for _, frontend := range slices.Sorted(maps.Keys(frontends)) {
				w.questions = append(w.questions, question{
					name, frontend, client, lab.Protocols[random.IntN(2)], frontends[frontend],
				})
			}
		}
	}
	w.expected = make([]string, len(w.questions))
}

// startSubject starts the proxy under test. An empty lane leaves sluice its default.
func (w *twins) startSubject(t *testing.T, lane string, flags ...string) {
	if *control {
		for _, node := range w.subject.Nodes {
			node.StartKubeProxy(t, lab.NFTables, flags...)
		}
		return
	}
	flags = append(flags, "--proxy-mode=nftables")
	if lane != "" {
		flags = append(flags, "--default-lane="+lane)
	}
	w.subject.StartSluice(t, flags...)
}

// A first look may miss an endpoint, or take a slow answer for a drop. A
// difference counts only if a thorough look at both worlds finds it too.
const quickFlows, thoroughFlows = 12, 100

func (w *twins) compare(t *testing.T, lane string, flags ...string) {
	w.startSubject(t, lane, flags...)
	var group errgroup.Group
	group.SetLimit(32)
	for i, q := range w.questions {
		group.Go(func() error {
			if w.expected[i] == "" {
				w.expected[i] = w.reference.observe(q, quickFlows, lab.Brief)
			}
			if agree(w.expected[i], w.subject.observe(q, quickFlows, lab.Brief)) {
				return nil
			}
			w.expected[i] = w.reference.observe(q, thoroughFlows, lab.Patience/6)
			if got := w.subject.observe(q, thoroughFlows, lab.Patience/6); !agree(w.expected[i], got) {
				t.Errorf("%s\n\tkube-proxy: %s\n\tsluice:     %s", q, w.expected[i], got)
			}
			return nil
		})
	}
	lab.Must(t, group.Wait())
	t.Logf("%d questions, with %d different answers", len(w.questions),
		len(slices.Compact(slices.Sorted(slices.Values(w.expected)))))
}

func (w *twins) compareHealth(t *testing.T) {
	w.startSubject(t, "")
	var urls []string
	for _, node := range w.subject.Nodes {
		urls = append(urls, fmt.Sprintf("http://%s/healthz", node.At(lab.IPv4, 10256)),
			fmt.Sprintf("http://%s/livez", node.At(lab.IPv4, 10256)))
		for _, service := range w.subject.services {
			for _, family := range lab.Families {
				if port := int(service.Spec.HealthCheckNodePort); port != 0 {
					urls = append(urls, fmt.Sprintf("http://%s/any/path", node.At(family, port)))
				}
			}
		}
	}
	expectSame := func() {
		for _, url := range urls {
			lab.Eventually(t, "the same reply from "+url, func() error {
				if want, got := w.reference.fetch(url), w.subject.fetch(url); got != want {
					return fmt.Errorf("\n\tkube-proxy: %s\n\tsluice:     %s", want, got)
				}
				return nil
			})
		}
	}
	expectSame()

	for _, world := range []*world{w.reference, w.subject} {
		world.Node2.Object.Spec.Taints = []corev1.Taint{
			{Key: "ToBeDeletedByClusterAutoscaler", Effect: corev1.TaintEffectNoSchedule},
		}
		world.Apply(t, world.Node2.Object,
			world.services["external-local"].SetEndpoints(world.near.Terminating(), world.far, world.otherPort))
		world.Settle(t)
	}
	expectSame()
	t.Logf("%d health replies, twice", len(urls))
}
