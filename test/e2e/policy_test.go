package e2e

import (
	"fmt"
	"strings"
	"testing"

	networkingv1 "k8s.io/api/networking/v1"

	"github.com/sluice-proxy/sluice/test/lab"
)

// enforce writes what a policy engine would: a stateful FORWARD chain that lets
// one direction of a pod talk to one peer alone.
func enforce(t *testing.T, pod *lab.Pod, direction networkingv1.PolicyType, peer *lab.Pod) {
	own, other := "daddr", "saddr"
	if direction == networkingv1.PolicyTypeEgress {
		own, other = other, own
	}
	pod.Node.Nft(t, fmt.Sprintf(`table inet policy-%[1]s { chain forward {
		type filter hook forward priority 0
		ct state established,related accept
		meta l4proto icmpv6 accept
		ip %[2]s %[4]s ip %[3]s != %[5]s drop
		ip6 %[2]s %[6]s ip6 %[3]s != %[7]s drop
	}; }`, pod.Name(), own, other, pod.IPv4, peer.IPv4, pod.IPv6, peer.IPv6))
}

func awaitVerdict(t *testing.T, from *lab.Pod, to *lab.Service, verdict string) {
	t.Helper()
	lab.Eventually(t, "the verdict to be "+verdict, func() error {
		explained := lab.Inspect[struct{ Verdict, Summary string }](t, from.Node, "explain",
			to.ClusterIP(lab.IPv4).String(), "--from="+from.IPv4.String())
		if explained.Verdict != verdict {
			return fmt.Errorf("it is %+v", explained)
		}
		return nil
	})
}

func TestNetworkPolicyIsNeverBypassed(t *testing.T) {
	t.Parallel()
	for name, wiring := range map[string]lab.Wiring{"routed": lab.Routed, "bridged": lab.Bridged} {
		for place, server := range map[string]int{"same-node": 0, "across-nodes": 1} {
			t.Run(name+"/"+place, func(t *testing.T) {
				t.Parallel()
				l := lab.New(t, lab.Options{})
				add := func(node int, name string) *lab.Pod {
					return l.Nodes[node].AddPodWith(t, name, lab.PodOptions{Wiring: wiring})
				}
				friend, stranger, confined := add(0, "friend"), add(0, "stranger"), add(0, "confined")
				guarded, open, forbidden := add(server, "guarded"), add(server, "open"), add(server, "forbidden")
				services := map[*lab.Pod]*lab.Service{}
				for _, pod := range []*lab.Pod{guarded, open, forbidden} {
					services[pod] = l.Service(pod.Name(), pod.Serve(t, 8080)).WithLane("relay")
					l.Apply(t, services[pod])
				}
				l.Apply(t, guarded.Policy(networkingv1.PolicyTypeIngress), confined.Policy(networkingv1.PolicyTypeEgress))
				enforce(t, guarded, networkingv1.PolicyTypeIngress, friend)
				enforce(t, confined, networkingv1.PolicyTypeEgress, open)
				l.StartSluice(t)

				eachKind(func(protocol lab.Protocol, family lab.Family) {
					for client, server := range map[*lab.Pod]*lab.Pod{friend: guarded, confined: open} {
						conn, reply := client.Open(t, protocol, services[server].ClusterIP(family))
						lab.Must(t, keepTalking(conn, reply))
					}
					expectOutcome(t, stranger.Host, protocol, services[guarded].ClusterIP(family), lab.Dropped)
					expectOutcome(t, confined.Host, protocol, services[forbidden].ClusterIP(family), lab.Dropped)
				})
				awaitVerdict(t, stranger, services[open], "relay")
			})
		}
	}
}

func TestChoosingTheLane(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{APIServer: true})
	client := l.Node1.AddPod(t, "client")
	web := l.Service("web", l.Node2.AddPod(t, "web").Serve(t, 8080))
	l.Apply(t, web)
	daemon := l.Node1.StartSluice(t, "--handoff=false")
	awaitEvent := func(text string) {
		t.Helper()
		lab.Eventually(t, "an Event about "+text, func() error {
			if events := l.API.Kubectl(t, "get", "events", "--all-namespaces"); !strings.Contains(events, text) {
				return fmt.Errorf("there are:\n%s", events)
			}
			return nil
		})
	}
	relayed, reply := client.Open(t, lab.TCP, web.ClusterIP(lab.IPv4))

	l.Apply(t, web.WithLane("direct"))
	awaitVerdict(t, client, web, "direct")
	lab.Expect(t, relayed, reply)
	lab.Must(t, relayed.Close())
	l.Node1.AwaitMetric(t, 1, "sluice_services", "lane=direct", "reason=annotation")

	l.Apply(t, web.WithLane("sideways"))
	awaitVerdict(t, client, web, "relay")
	awaitEvent("sideways")

	l.Node1.Object.Annotations = map[string]string{lab.LaneAnnotation: "direct"}
	l.Apply(t, web.WithLane("relay"), l.Node1.Object)
	awaitVerdict(t, client, web, "direct")
	l.Node1.Object.Annotations = nil
	l.Apply(t, l.Node1.Object, web.WithLane("auto"))
	awaitVerdict(t, client, web, "relay")

	// kube-proxy's own role is enough for the relay.
	daemon.Stop(t)
	delete(web.Annotations, lab.LaneAnnotation)
	l.Apply(t, web)
	l.Node1.StartSluice(t, "--kubeconfig="+l.API.Kubeconfig(lab.ProxyUser))
	client.Ask(t, lab.TCP, web.ClusterIP(lab.IPv6))
	awaitVerdict(t, client, web, "relay")
}
