// Package dns asks a real CoreDNS through sluice, with real resolvers.
package dns

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/miekg/dns"
	corev1 "k8s.io/api/core/v1"

	"github.com/sluice-proxy/sluice/test/lab"
)

// resolveVariable makes this binary Go's resolver, as testdata/resolve.c is the C libraries'.
const resolveVariable = "SLUICE_TEST_RESOLVE"

func TestMain(m *testing.M) {
	if os.Getenv(resolveVariable) == "" {
		lab.Main(m)
		return
	}
	addresses, err := (&net.Resolver{PreferGo: true}).LookupHost(context.Background(), os.Args[1])
	if failure, ok := errors.AsType[*net.DNSError](err); ok && failure.IsNotFound {
		addresses = []string{"absent"}
	} else if err != nil {
		addresses = []string{err.Error()}
	}
	fmt.Println(strings.Join(addresses, "\n"))
}

type cluster struct {
	*lab.Lab
	daemon *lab.Sluice
	// shop and bank are clients in the namespaces of those names, and each has a Service "db".
	shop, bank     *lab.Pod
	shopDB, bankDB *lab.Service
	nameServers    []*lab.Pod
	service        *lab.Service
	resolvers      map[string]string
}

func newCluster(t *testing.T) *cluster {
	c := &cluster{Lab: lab.New(t, lab.Options{APIServer: true})}
	c.shop, c.bank = c.Node1.AddPodWith(t, "shop", lab.PodOptions{Namespace: "shop"}),
		c.Node1.AddPodWith(t, "bank", lab.PodOptions{Namespace: "bank", Wiring: lab.Bridged})
	c.shopDB, c.bankDB = c.addService(t, "shop", "db", nil), c.addService(t, "bank", "db", nil)
	for name, family := range map[string]lab.Family{"four": lab.IPv4, "six": lab.IPv6} {
		c.addService(t, "shop", name, func(spec *corev1.ServiceSpec) { lab.KeepFamily(spec, family) })
	}
	c.addService(t, "shop", "headless", func(spec *corev1.ServiceSpec) {
		spec.ClusterIP, spec.ClusterIPs = "None", []string{"None"}
	})
	c.addService(t, "shop", "alias", func(spec *corev1.ServiceSpec) {
		*spec = corev1.ServiceSpec{Type: corev1.ServiceTypeExternalName, ExternalName: "www.example.com"}
	})
	c.service = c.DNSService()
	for i, node := range c.Nodes {
		c.nameServers = append(c.nameServers, node.AddPod(t, fmt.Sprint("coredns-", i)))
		c.service.Endpoints = append(c.service.Endpoints, c.startCoreDNS(t, c.nameServers[i], "cluster.local"))
	}
	c.Apply(t, c.service)
	c.buildResolvers(t)
	return c
}

// outsideZone stands for the rest of the world. Its TTLs outlast any test.
const outsideZone = `$TTL 60
.                  SOA   ns.example.com. admin.example.com. 1 60 60 60 60
www.example.com.   A     203.0.113.1
www.example.com.   AAAA  2001:db8:f::1
four.example.com.  A     203.0.113.4
six.example.com.   AAAA  2001:db8:f::6
alias.example.com. CNAME www.example.com.
pool.example.com.  A     203.0.113.11
pool.example.com.  A     203.0.113.12
pool.example.com.  A     203.0.113.13
wiki.corp.example. A     203.0.113.9
`

// startCoreDNS runs it with kubeadm's TTL and rotation, but without a cache that would hide a stale answer of sluice's.
func (c *cluster) startCoreDNS(t *testing.T, pod *lab.Pod, domain string) lab.Endpoint {
	const corefile = "%s in-addr.arpa ip6.arpa {\nkubernetes {\nkubeconfig %s %s\nttl 30\n}\nloadbalance\n}\n" +
		". {\nfile %s\nloadbalance\n}\n"
	zone := c.WriteFile(t, pod.Name()+".zone", outsideZone)
	text := fmt.Sprintf(corefile, domain, c.API.Kubeconfig(lab.AdminUser), lab.KubeContext, zone)
	pod.Spawn(t, "coredns", "-conf", c.WriteFile(t, pod.Name()+".conf", text))
	awaitAnswer(t, pod, "kubernetes.default.svc."+domain, lab.ServiceNetwork.Nth(1).IPv4.String())
	return pod.Endpoint(53)
}

// awaitAnswer waits until the name server in the pod gives the name that address, or none.
func awaitAnswer(t *testing.T, pod *lab.Pod, name, want string) {
	t.Helper()
	lab.Eventually(t, "CoreDNS to know of "+name, func() error {
		got := pod.TryExec(t, nil, "dig", "+short", "+tries=1", "+time=1", "@127.0.0.1", name)
		if first, _, _ := strings.Cut(got.Stdout, "\n"); got.Code != 0 || first != want {
			return fmt.Errorf("dig: %s", got)
		}
		return nil
	})
}

func (c *cluster) addService(t *testing.T, namespace, name string, edit func(*corev1.ServiceSpec)) *lab.Service {
	service := c.Service(name, c.Outside.Endpoint(5432))
	service.Namespace = namespace
	if edit != nil {
		edit(&service.Spec)
	}
	c.Apply(t, service)
	return service
}

func (c *cluster) buildResolvers(t *testing.T) {
	self, err := os.Executable()
	lab.Must(t, err)
	c.resolvers = map[string]string{"go": self}
	for library, compiler := range map[string]string{"glibc": "gcc", "musl": "musl-gcc"} {
		c.resolvers[library] = filepath.Join(c.Dir, library)
		c.Node1.Exec(t, compiler, "-o", c.resolvers[library], "testdata/resolve.c")
	}
	c.resolvers["c-ares"] = filepath.Join(c.Dir, "c-ares")
	c.Node1.Exec(t, "gcc", "-o", c.resolvers["c-ares"], "testdata/ares.c", "-lcares")
}

func (c *cluster) restart(t *testing.T, flags ...string) {
	if c.daemon != nil {
		c.daemon.Stop(t)
	}
	c.daemon = c.Node1.StartSluice(t,
		append(flags, "--resolv-conf="+c.WriteFile(t, "node.conf", "search corp.example\n"))...)
}

// What follows the name server in a resolv.conf.
const (
	shopSearch = "search shop.svc.cluster.local svc.cluster.local cluster.local corp.example\noptions ndots:5"
	noSearch   = "search .\noptions ndots:0"
)

// resolve returns the sorted addresses, or the error, that a resolver in the pod comes to.
func (c *cluster) resolve(t *testing.T, pod *lab.Pod, resolver, settings, name string) string {
	t.Helper()
	file := c.WriteFile(t, "resolv.conf",
		fmt.Sprintf("nameserver %s\n%s\n", c.service.ClusterIP(lab.IPv4).Addr(), settings))
	script := fmt.Sprintf("mount --bind %s /etc/resolv.conf && %s=1 exec %s %s", file, resolveVariable,
		c.resolvers[resolver], name)
	lines := strings.Split(strings.TrimSpace(pod.Exec(t, "unshare", "--mount", "sh", "-c", script)), "\n")
	slices.Sort(lines)
	return strings.Join(lines, " ")
}

func (c *cluster) dial(from *lab.Host, network string, family lab.Family) (*dns.Conn, error) {
	conn, err := from.DialContext(context.Background(), network, c.service.ClusterIP(family).String())
	return &dns.Conn{Conn: conn, UDPSize: dns.MaxMsgSize}, err
}

func (c *cluster) exchange(from *lab.Host, network string, family lab.Family, query *dns.Msg) (*dns.Msg, error) {
	conn, err := c.dial(from, network, family)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	reply, _, err := (&dns.Client{Timeout: lab.Patience}).ExchangeWithConn(query, conn)
	return reply, err
}

// summary is a reply's code, and the data of each answer.
func summary(reply *dns.Msg) string {
	words := []string{dns.RcodeToString[reply.Rcode]}
	for _, record := range reply.Answer {
		words = append(words, dns.Field(record, dns.NumField(record)))
	}
	return strings.Join(words, " ")
}

func (c *cluster) expect(t *testing.T, from *lab.Host, name string, kind uint16, want string) {
	t.Helper()
	for i, network := range []string{"udp", "tcp", "udp", "tcp"} {
		reply, err := c.exchange(from, network, lab.Families[i/2], new(dns.Msg).SetQuestion(name, kind))
		if err != nil {
			t.Errorf("%s asking for %s over %s: %v", from.Name(), name, network, err)
		} else if got := summary(reply); got != want || reply.Question[0].Name != name {
			t.Errorf("%s asking for %s over %s got %q for %s, want %q", from.Name(), name, network, got,
				reply.Question[0].Name, want)
		}
	}
}

func (c *cluster) metric(t *testing.T, name string, labels ...string) float64 {
	return c.Node1.Metrics(t).Sum(name, labels...)
}
