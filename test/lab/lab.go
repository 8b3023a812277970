package lab

import (
	"cmp"
	"os"
	"path/filepath"
	"sync/atomic"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/netlab"
)

// Options shape a lab. The zero value is the usual one.
type Options struct {
	// APIServer feeds the proxies from a real etcd and kube-apiserver, which
	// take some seconds to start. Otherwise they read manifest files.
	APIServer bool
	// VXLAN carries pod traffic between the nodes in a tunnel, as flannel does.
	VXLAN bool
	// MTU is that of the nodes' and the outside host's links; 0 means 1500.
	MTU int
	// PodMTU is that of the pods' links; 0 means the largest that fits.
	PodMTU int
	// NoBridgeNetfilter keeps bridged packets from the nodes' firewall and conntrack.
	NoBridgeNetfilter bool
	// NoOffloads switches offloads off on every link, so that checksums count.
	NoOffloads bool
}

// Lab is one cluster and its surroundings.
type Lab struct {
	Node1, Node2 *Node
	Nodes        []*Node
	// Outside is beyond Router. What it sends to Service addresses enters at
	// Node1, until EnterAt says otherwise.
	Outside, Router *Host
	// API is nil unless Options.APIServer is set.
	API *APIServer
	// Manifests is the directory that the proxies read when API is nil.
	Manifests string
	// Dir holds the lab's files, and is removed with it.
	Dir string

	options  Options
	owner    TB
	objects  objects
	services atomic.Int32 // how many have been given addresses
	marker   marker
}

const (
	// Uplink is the name of the link by which each host, node and pod is reached.
	Uplink = "eth0"

	switchName = "switch"
	// entryTable routes what Outside sends. Were its routes in the main table,
	// they would send a node's unproxied Service traffic back to it.
	entryTable = 100
)

// New builds a lab with no pods and no proxy running.
func New(t TB, options Options) *Lab {
	t.Helper()
	if !netlab.Isolated() {
		t.Fatalf("a lab needs private namespaces: call lab.Main from TestMain, or netlab.Isolate from main")
	}
	options.MTU = cmp.Or(options.MTU, 1500)
	options.PodMTU = cmp.Or(options.PodMTU, options.overlayMTU())
	dir, err := os.MkdirTemp("", "lab")
	Must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })

	l := &Lab{Dir: dir, options: options, owner: t}
	l.addRouter(t)
	l.Node1, l.Node2 = l.addNode(t, 1), l.addNode(t, 2)
	l.Nodes = []*Node{l.Node1, l.Node2}
	l.Node1.routeTo(t, l.Node2)
	l.Node2.routeTo(t, l.Node1)
	l.EnterAt(t, l.Node1)

	if options.APIServer {
		l.API = l.startAPIServer(t)
		l.objects.store = l.API
	} else {
		files := newManifestDir(t, dir)
		l.Manifests, l.objects.store = files.path, files
	}
	l.Apply(t, l.Node1.Object, l.Node2.Object)
	return l
}

// WriteFile puts a file into the lab's directory, and returns its path.
func (l *Lab) WriteFile(t TB, name, text string) string {
	t.Helper()
	path := filepath.Join(l.Dir, name)
	Must(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func (o Options) overlayMTU() int {
	if o.VXLAN {
		return o.MTU - netlab.VXLANOverhead
	}
	return o.MTU
}

func (l *Lab) addRouter(t TB) {
	t.Helper()
	router := l.newHost(t, "router", NodeNetwork.Nth(1))
	l.Router, l.Outside = router, l.newHost(t, "outside", OutsideNetwork.Nth(10))
	Must(t, router.Forward())
	Must(t, router.AddBridge(switchName, l.options.MTU, NodeNetwork.member(router.Addresses)...))
	router.setBridgeNetfilter(t, false)

	gateway := OutsideNetwork.Nth(1)
	l.connect(t, l.options.MTU,
		netlab.End{In: router.Namespace, Name: l.Outside.Name(), Addresses: OutsideNetwork.member(gateway)},
		netlab.End{In: l.Outside.Namespace, Name: Uplink, Addresses: OutsideNetwork.member(l.Outside.Addresses)})
	l.Outside.setGateway(t, gateway)

	for family, number := range map[Family]int{IPv4: unix.AF_INET, IPv6: unix.AF_INET6} {
		Must(t, router.SetRoutes(netlab.Route{To: netlab.Everywhere(gateway.IP(family))}))
		rule := netlink.NewRule()
		rule.Family, rule.IifName, rule.Table = number, l.Outside.Name(), entryTable
		Must(t, router.Netlink().RuleAdd(rule))
	}
}

// EnterAt routes what Outside sends to cluster, external and load-balancer IPs
// through a node.
func (l *Lab) EnterAt(t TB, node *Node) {
	t.Helper()
	for _, family := range Families {
		for _, to := range []Network{ServiceNetwork, ExternalNetwork} {
			Must(t, l.Router.SetRoutes(netlab.Route{To: to.Prefix(family), Via: node.IP(family), Table: entryTable}))
		}
	}
}

// AddNeighbour puts a plain host on the nodes' network, at the nth address.
// The lab itself uses 1, 2, 11 and 12.
func (l *Lab) AddNeighbour(t TB, name string, nth int) *Host {
	t.Helper()
	host := l.newHost(t, name, NodeNetwork.Nth(nth))
	l.connect(t, l.options.MTU,
		netlab.End{In: l.Router.Namespace, Name: name, Bridge: switchName},
		netlab.End{In: host.Namespace, Name: Uplink, Addresses: NodeNetwork.member(host.Addresses)})
	t.Cleanup(func() { _ = l.Router.DeleteLink(name) })
	// A switch sends no frame back where it came from.
	port, err := l.Router.Link(name)
	Must(t, err)
	Must(t, l.Router.Netlink().LinkSetHairpin(port, false))
	host.setGateway(t, l.Router.Addresses)
	return host
}

func (l *Lab) connect(t TB, mtu int, a, b netlab.End) {
	t.Helper()
	Must(t, netlab.Connect(a, b, mtu))
	l.applyOffloads(t, a.In, a.Name)
	l.applyOffloads(t, b.In, b.Name)
}

func (l *Lab) applyOffloads(t TB, ns *netlab.Namespace, link string) {
	t.Helper()
	if l.options.NoOffloads {
		Must(t, ns.SetOffloads(link, false))
	}
}
