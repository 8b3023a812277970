package transparency

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/sluice-proxy/sluice/internal/netlab"
	"github.com/sluice-proxy/sluice/internal/netlab/echo"
	"github.com/sluice-proxy/sluice/test/lab"
)

// serverPort is where endpoints listen, unless a test needs another port.
const serverPort = 8080

// spareNetwork is one that the lab does not use.
var spareNetwork = lab.Network{
	IPv4: netip.MustParsePrefix("203.0.113.0/24"),
	IPv6: netip.MustParsePrefix("2001:db8:c::/64"),
}

// A world is a lab with one client pod and one Service. Only the first node runs a proxy.
type world struct {
	*lab.Lab
	node *lab.Node
	// pod is on that node, and server on the other.
	pod    *lab.Pod
	server *lab.Server
	// web has every kind of frontend, and server as its endpoint.
	web *lab.Service

	// flags are for sluice alone, and mode for kube-proxy alone.
	flags []string
	mode  lab.KubeProxyMode
}

func newWorld(t *testing.T, options lab.Options, flags ...string) *world {
	t.Helper()
	options.APIServer = options.APIServer || control
	l := lab.New(t, options)
	w := &world{Lab: l, node: l.Node1, flags: flags, mode: lab.IPTables}
	w.pod = l.Node1.AddPod(t, "client")
	w.server = l.Node2.AddPod(t, "web").Serve(t, serverPort)
	w.web = l.Service("web", w.server).WithLoadBalancer()
	l.Apply(t, w.web)
	return w
}

// start runs the proxy under test, and waits until it serves.
func (w *world) start(t *testing.T) *lab.Process {
	t.Helper()
	if !control {
		return w.node.StartSluice(t, w.flags...).Process
	}
	// The sync period is also how long kube-proxy waits before it repeats a write that failed.
	proxy := w.node.StartKubeProxy(t, w.mode, "--iptables-min-sync-period=10ms", "--iptables-sync-period=3s")
	w.Settle(t)
	return proxy
}

// publish applies Services, and waits until the running proxy serves them. They are deleted when t ends.
func (w *world) publish(t *testing.T, services ...*lab.Service) {
	t.Helper()
	for _, service := range services {
		w.Apply(t, service)
		t.Cleanup(func() { w.Delete(t, service) })
	}
	w.Settle(t)
}

// newHost makes a host with no link, for a test to wire in its own way.
func newHost(t *testing.T, name string, addresses lab.Addresses) *lab.Host {
	t.Helper()
	ns, err := netlab.New(name)
	lab.Must(t, err)
	t.Cleanup(ns.Close)
	return &lab.Host{Namespace: ns, Addresses: addresses}
}

// hold gives a link more addresses until t ends.
func hold(t *testing.T, host *lab.Host, link string, addresses ...netip.Prefix) {
	t.Helper()
	lab.Must(t, host.AddAddresses(link, addresses...))
	t.Cleanup(func() {
		for _, address := range addresses {
			_ = host.DeleteAddress(link, address)
		}
	})
}

// serveAt starts an echo server on addresses that the host holds besides its own.
func serveAt(t *testing.T, host *lab.Host, name string, addresses lab.Addresses, port int) lab.Endpoint {
	t.Helper()
	server, err := echo.Serve(host.Namespace, name, addresses.At(lab.IPv4, port), addresses.At(lab.IPv6, port))
	lab.Must(t, err)
	t.Cleanup(server.Close)
	return lab.Endpoint{Addresses: addresses, Port: port}
}

// within returns the addresses as a link on that network holds them.
func within(network lab.Network, a lab.Addresses) []netip.Prefix {
	return []netip.Prefix{netip.PrefixFrom(a.IPv4, network.IPv4.Bits()), netip.PrefixFrom(a.IPv6, network.IPv6.Bits())}
}

// alone returns the addresses as a link holds them with no network around them.
func alone(a lab.Addresses) []netip.Prefix {
	return []netip.Prefix{netlab.Only(a.IPv4), netlab.Only(a.IPv6)}
}

func balancerIPs(service *lab.Service) lab.Addresses {
	return lab.Addresses{IPv4: service.LoadBalancerIP(lab.IPv4).Addr(), IPv6: service.LoadBalancerIP(lab.IPv6).Addr()}
}

// onPort moves both ports of a Service to another number.
func onPort(service *lab.Service, port int32) *lab.Service {
	for i := range service.Spec.Ports {
		service.Spec.Ports[i].Port = port
	}
	return service
}

// nodePort is the Service's node port on the proxy's node.
func (w *world) nodePort(service *lab.Service) destination {
	return func(family lab.Family) netip.AddrPort { return service.NodePort(w.node.IP(family)) }
}

// everyClient reaches a Service with a node port from a pod, from outside and from the node.
func (w *world) everyClient(service *lab.Service) paths {
	return slices.Concat(
		between(w.pod.Host, service.ClusterIP),
		between(w.Outside, w.nodePort(service)),
		between(w.node.Host, service.ClusterIP))
}

// localhost reaches a Service's node port on loopback, over TCP. kube-proxy does not serve ::1.
func (w *world) localhost(service *lab.Service) paths {
	all := paths{{w.node.Host, lab.TCP, service.NodePort(lab.Loopback.IPv4)}}
	if control {
		return all
	}
	return append(all, path{w.node.Host, lab.TCP, service.NodePort(lab.Loopback.IPv6)})
}
