package dns

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice-proxy/sluice/test/lab"
)

var (
	seed    = flag.Uint64("seed", 1, "the seed of the differential test")
	changes = flag.Int("changes", 12, "how many times the differential test makes, changes or deletes a Service")
)

// answersAgree asks the same CoreDNS from two like pods: one on a node with DNS handling, and one on a node without.
// Each changed name was cached just before, so a stale answer would still be there.
func (c *cluster) answersAgree(t *testing.T) {
	c.Node2.StartSluice(t, "--dns-search=off")
	plain := c.Node2.AddPodWith(t, "plain", lab.PodOptions{Namespace: "shop"})
	c.Settle(t)
	random, resolvers := rand.New(rand.NewPCG(*seed, 0)), append(slices.Sorted(maps.Keys(c.resolvers)), "dig")
	compare := func(name string) {
		t.Helper()
		resolver := resolvers[random.IntN(len(resolvers))]
		want := c.look(t, plain, resolver, name)
		for range 2 {
			if got := c.look(t, c.shop, resolver, name); got != want {
				t.Fatalf("seed %d: %s makes %q of %s, and %q without DNS handling", *seed, resolver, got, name, want)
			}
		}
	}
	others := []string{
		"www.example.com", "WWW.Example.COM", "pool.example.com", "alias.example.com", "six.example.com",
		"absent.example.com",
		"db", "db.bank", "alias", "headless", "four", "wiki", "typo.example.",
	}
	present := map[string]*lab.Service{}
	for range *changes {
		name := fmt.Sprint("s", random.IntN(2))
		forms := []string{name, name + ".shop", name + ".shop.svc.cluster.local."}
		for _, form := range forms {
			compare(form)
		}
		present[name] = c.change(t, name, present[name], random)
		for _, form := range append(forms, others[random.IntN(len(others))], others[random.IntN(len(others))]) {
			compare(form)
		}
	}
	if hits := c.metric(t, "sluice_dns_cache_hits_total", "by=kernel"); hits < float64(*changes) {
		t.Errorf("the kernel answered only %v queries", hits)
	}
}

// change replaces a Service with one of any kind, or with none. It returns once all concerned have heard of that.
func (c *cluster) change(t *testing.T, name string, old *lab.Service, random *rand.Rand) *lab.Service {
	if old != nil {
		c.Delete(t, old)
	}
	var service *lab.Service
	var want string
	switch random.IntN(5) {
	case 0:
	case 1:
		service, want = c.addService(t, "shop", name, func(spec *corev1.ServiceSpec) {
			*spec = corev1.ServiceSpec{Type: corev1.ServiceTypeExternalName, ExternalName: "db.bank.svc.cluster.local"}
		}), "db.bank.svc.cluster.local."
	case 2:
		service, want = c.addService(t, "shop", name, func(spec *corev1.ServiceSpec) {
			spec.ClusterIP, spec.ClusterIPs = "None", []string{"None"}
		}), c.Outside.IPv4.String()
	default:
		service = c.addService(t, "shop", name, nil)
		want = service.ClusterIP(lab.IPv4).Addr().String()
	}
	for _, server := range c.nameServers {
		awaitAnswer(t, server, name+".shop.svc.cluster.local", want)
	}
	c.Settle(t)
	return service
}

// look is resolve, with dig as one more resolver. Of dig's output it keeps all but the TTLs, the ID and the order.
func (c *cluster) look(t *testing.T, pod *lab.Pod, resolver, name string) string {
	t.Helper()
	if resolver != "dig" {
		return c.resolve(t, pod, resolver, shopSearch, name)
	}
	// Without a search list of its own, dig would be asking for a short name.
	if !strings.Contains(name, "example") && !strings.HasSuffix(name, ".") {
		name += ".svc.cluster.local"
	}
	server := "@" + c.service.ClusterIP(lab.IPv6).Addr().String()
	output := pod.Exec(t, "dig", "+noall", "+comments", "+question", "+answer", "+nottlid", server, name)
	var lines []string
	for line := range strings.Lines(output) {
		line, _, _ = strings.Cut(line, ", id: ")
		if !strings.HasPrefix(line, "; COOKIE") {
			lines = append(lines, line)
		}
	}
	slices.Sort(lines)
	return strings.Join(lines, "")
}
