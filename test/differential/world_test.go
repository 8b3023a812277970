// Package differential plays the same scenarios in two identical labs, one with
// the real kube-proxy and one with sluice, and compares what the peers observe.
// Under random firewalls it also compares what the node does: the links that a
// flow takes and the conntrack entries that it leaves.
//
//	go test ./test/differential -run /firewall -seed 100 -rule-sets 200
//	go test ./test/differential -run /firewall/relay -seed 7 -rule-sets 1 -probes 'outside to .* UDP'
//	go test ./test/differential -run /firewall -control
package differential

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice-proxy/sluice/test/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

type world struct {
	*lab.Lab
	clients []*lab.Host
	// self is the first client's own pod, near is on its node and far on the other.
	self, near, far, otherPort, onNode1, onNode2, external lab.Endpoint
	services                                               map[string]*lab.Service
	udpFlows                                               atomic.Uint32
}

func newWorld(t *testing.T, scenarios map[string]scenario) *world {
	w := &world{Lab: lab.New(t, lab.Options{APIServer: true}), services: map[string]*lab.Service{}}
	routed, far := w.Node1.AddPod(t, "routed"), w.Node2.AddPod(t, "far")
	w.clients = []*lab.Host{
		routed.Host, w.Node1.AddBridgedPod(t, "bridged").Host, w.Node2.AddPod(t, "abroad").Host, w.Node1.Host,
		w.Outside,
	}
	serve := func(host *lab.Host, port int) lab.Endpoint { return host.Serve(t, port).Endpoint() }
	w.self, w.near, w.far, w.otherPort = serve(routed.Host, 8080), serve(w.Node1.AddBridgedPod(t, "near").Host, 8080),
		serve(far.Host, 8080), serve(far.Host, 9090)
	w.onNode1, w.onNode2, w.external = serve(w.Node1.Host, 8080), serve(w.Node2.Host, 8080),
		serve(w.AddNeighbour(t, "external", 50), 8080)
	for _, node := range w.Nodes {
		// kube-proxy's refusals are ICMP errors, and a limit on those would look like a drop.
		lab.Must(t, node.SetSysctls("net.ipv4.icmp_ratemask=0", "net.ipv6.icmp.ratemask=0"))
	}
	for i, name := range slices.Sorted(maps.Keys(scenarios)) {
		s := w.Service(name)
		scenarios[name](w, s)
		// The API servers would each pick another.
		if s.Spec.Type == corev1.ServiceTypeLoadBalancer &&
			s.Spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal {
			s.Spec.HealthCheckNodePort = int32(32767 - i)
		}
		w.services[name] = s
		w.Apply(t, s)
	}
	return w
}

// question is one client's try at one frontend. It means the same in both worlds.
type question struct {
	service, frontend string
	client            int
	protocol          lab.Protocol
	to                netip.AddrPort
}

func (q question) String() string {
	return fmt.Sprintf("%s by %s %s %s from client %d", q.service, q.frontend, q.protocol, q.to, q.client)
}

func (w *world) frontends(s *lab.Service, family lab.Family) map[string]netip.AddrPort {
	frontends := map[string]netip.AddrPort{"ClusterIP": s.ClusterIP(family)}
	if s.Spec.Ports[0].NodePort != 0 {
		frontends["NodePort"] = s.NodePort(w.Node1.IP(family))
	}
	if len(s.Status.LoadBalancer.Ingress) > 0 {
		frontends["LoadBalancer"] = s.LoadBalancerIP(family)
	}
	if len(s.Spec.ExternalIPs) > 0 {
		frontends["ExternalIP"] = s.ExternalIP(family)
	}
	maps.DeleteFunc(frontends, func(_ string, to netip.AddrPort) bool { return !to.IsValid() })
	return frontends
}

// notPermitted is what netfilter gives a UDP sender on the node, for a refusal and a drop alike.
const notPermitted = "EPERM"

// agree allows for one deliberate difference: with sluice, such a sender may see what any other would.
func agree(kubeProxy, sluice string) bool {
	if kubeProxy == notPermitted && sluice != notPermitted {
		return sluice == string(lab.Refused) || sluice == string(lab.Dropped)
	}
	return kubeProxy == sluice
}

// observe returns every different thing that so many flows come to: which
// endpoint answered and whom it saw, or how they failed.
func (w *world) observe(q question, flows int, timeout time.Duration) string {
	seen := make([]string, flows)
	var answered bool
	for i := range seen {
		seen[i], answered = w.try(q, timeout)
		if answered {
			continue
		}
		// One endpoint may be out of reach and the next answer. A drop takes the
		// whole timeout, so the other flows wait together.
		if seen[i] == string(lab.Dropped) {
			var rest sync.WaitGroup
			for j := i + 1; j < flows; j++ {
				rest.Go(func() { seen[j], _ = w.try(q, timeout) })
			}
			rest.Wait()
		} else {
			seen = seen[:i+1]
		}
		break
	}
	slices.Sort(seen)
	return strings.Join(slices.Compact(seen), "; ")
}

func (w *world) try(q question, timeout time.Duration) (outcome string, answered bool) {
	var reply lab.Reply
	conn, err := w.clients[q.client].DialFrom(q.protocol, w.freshSource(q.protocol), q.to, timeout)
	if err == nil {
		defer conn.Close()
		reply, err = conn.Ask()
	}
	switch {
	case errors.Is(err, syscall.EPERM):
		return notPermitted, false
	case err != nil:
		return string(lab.OutcomeOf(err)), false
	}
	return fmt.Sprintf("%s:%d saw %s", reply.Server, reply.Local.Port(), reply.Source.Addr()), true
}

// freshSource keeps a UDP client from joining a flow that began under earlier settings.
func (w *world) freshSource(protocol lab.Protocol) netip.AddrPort {
	const firstPort, ports = 32768, 28000
	if protocol != lab.UDP {
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(netip.Addr{}, uint16(firstPort+w.udpFlows.Add(1)%ports))
}

var timestamp = regexp.MustCompile(`\d{4}-\d\d-\d\dT[^"]+`)

// fetch returns a health reply, without what depends on the time.
func (w *world) fetch(url string) string {
	response, err := w.Outside.Get(url)
	if err != nil {
		return string(lab.OutcomeOf(err))
	}
	response.Header.Del("Date")
	response.Header.Del("Content-Length")
	return fmt.Sprintf("%d %v %s", response.Status, response.Header, timestamp.ReplaceAllString(response.Body, "TIME"))
}
