package lab

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice-proxy/sluice/internal/netlab"
)

// Wiring is how a pod is attached to its node.
type Wiring int

const (
	// Routed is a veth whose node end holds the gateway address, as kindnet makes.
	Routed Wiring = iota
	// Bridged is a veth on the node's bridge, as flannel makes.
	Bridged
	// Unnumbered is a routed veth whose node end has no address, as Calico makes.
	Unnumbered
)

// PodOptions shape a pod. The zero value is the usual one.
type PodOptions struct {
	Wiring Wiring
	// Namespace is "default" when empty.
	Namespace string
	// Labels are added to app=NAME.
	Labels map[string]string
	// Addresses, when set, are those of a pod that has been removed.
	Addresses Addresses
	// MTU overrides Options.PodMTU.
	MTU int
	// Cable takes the place of the veth.
	Cable *Cable
	// Unlisted keeps the Pod object from the proxies until the test applies it.
	Unlisted bool
}

// Pod is a host inside a node.
type Pod struct {
	*Host
	Node   *Node
	Object *corev1.Pod
	// NodeLink is the name of the node's end of the pod's veth.
	NodeLink string
}

// podsPerWiring is how many addresses follow the gateway's in half a /24.
const podsPerWiring = 125

// unnumberedGateway is the made-up next hop of an Unnumbered pod.
var unnumberedGateway = Addresses{netip.MustParseAddr("169.254.1.1"), netip.MustParseAddr("fe80::1")}

// AddPod adds a routed pod in namespace default.
func (n *Node) AddPod(t TB, name string) *Pod {
	t.Helper()
	return n.AddPodWith(t, name, PodOptions{})
}

// AddBridgedPod adds a pod on the node's bridge, in namespace default.
func (n *Node) AddBridgedPod(t TB, name string) *Pod {
	t.Helper()
	return n.AddPodWith(t, name, PodOptions{Wiring: Bridged})
}

// AddPodWith adds a pod and applies its object.
func (n *Node) AddPodWith(t TB, name string, options PodOptions) *Pod {
	t.Helper()
	nth := n.allocate(t, options.Wiring)
	p := &Pod{
		Host:     n.lab.newHost(t, name, cmp.Or(options.Addresses, n.Pods.Nth(nth))),
		Node:     n,
		NodeLink: fmt.Sprintf("veth%d", nth),
	}
	p.nodeName = n.Name()
	p.Object = p.object(options)
	p.pod = &corev1.ObjectReference{Kind: "Pod", Namespace: p.Object.Namespace, Name: p.Object.Name}
	p.wire(t, options.Wiring, options.Cable, cmp.Or(options.MTU, n.lab.options.PodMTU))
	t.Cleanup(func() { _ = n.DeleteLink(p.NodeLink) })
	if !options.Unlisted {
		n.lab.Apply(t, p.Object)
	}
	return p
}

// Remove unplugs the pod and deletes its object. Its sockets tell nobody.
func (p *Pod) Remove(t TB) {
	t.Helper()
	Must(t, p.Node.DeleteLink(p.NodeLink))
	p.lab.Delete(t, p.Object)
}

// allocate returns the place of a new pod in the node's network. The bridge
// comes with its first pod.
func (n *Node) allocate(t TB, wiring Wiring) int {
	t.Helper()
	n.mu.Lock()
	defer n.mu.Unlock()
	count, gateway := &n.routedPods, 1
	if wiring == Bridged {
		count, gateway = &n.bridgedPods, 129
		if *count == 0 {
			Must(t, n.AddBridge(PodBridge, n.lab.options.PodMTU, n.bridged.member(n.bridged.Nth(1))...))
			n.setBridgeNetfilter(t, !n.lab.options.NoBridgeNetfilter)
			n.lab.applyOffloads(t, n.Namespace, PodBridge)
		}
	}
	*count++
	if *count > podsPerWiring {
		t.Fatalf("%s has room for %d pods of each wiring", n.Name(), podsPerWiring)
	}
	return gateway + *count
}

func (p *Pod) wire(t TB, wiring Wiring, cable *Cable, mtu int) {
	t.Helper()
	n := p.Node
	outer := netlab.End{In: n.Namespace, Name: p.NodeLink}
	inner := netlab.End{In: p.Namespace, Name: Uplink, Addresses: p.alone()}
	gateway := unnumberedGateway
	switch wiring {
	case Routed:
		gateway = n.Pods.Nth(1)
		outer.Addresses = gateway.alone()
	case Bridged:
		gateway = n.bridged.Nth(1)
		outer.Bridge, inner.Addresses = PodBridge, n.bridged.member(p.Addresses)
	case Unnumbered:
	}
	if cable != nil {
		cable.connect(t, mtu, outer, inner)
	} else {
		p.lab.connect(t, mtu, outer, inner)
	}
	p.setGateway(t, gateway)
	if wiring == Bridged {
		return
	}
	link, err := n.Link(p.NodeLink)
	Must(t, err)
	for _, family := range Families {
		Must(t, n.SetRoutes(netlab.Route{To: netlab.Only(p.IP(family)), Link: p.NodeLink}))
		if wiring == Unnumbered {
			Must(t, p.SetNeighbour(Uplink, gateway.IP(family), link.Attrs().HardwareAddr))
		}
	}
}

func (p *Pod) object(options PodOptions) *corev1.Pod {
	labels := map[string]string{"app": p.Name()}
	maps.Copy(labels, options.Labels)
	status := corev1.PodStatus{
		Phase:      corev1.PodRunning,
		Conditions: []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}},
		PodIP:      p.IPv4.String(),
	}
	for _, address := range p.Strings() {
		status.PodIPs = append(status.PodIPs, corev1.PodIP{IP: address})
	}
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Name: p.Name(), Namespace: cmp.Or(options.Namespace, metav1.NamespaceDefault), Labels: labels,
		},
		Spec:   corev1.PodSpec{NodeName: p.nodeName, Containers: []corev1.Container{{Name: "main", Image: "none"}}},
		Status: status,
	}
}
