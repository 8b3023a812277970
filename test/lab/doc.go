// Package lab is a small dual-stack cluster in network namespaces, for black-box
// tests and benchmarks of sluice and of the real kube-proxy.
//
//	Outside 198.51.100.10
//	    │
//	 Router ─── 192.0.2.0/24 ─┬───────────────┬───────────── Control .2
//	                          │               │              etcd, kube-apiserver
//	                     Node1 .11       Node2 .12
//	                    10.244.1.0/24   10.244.2.0/24
//	                     │         │
//	            routed pods     cni0 ── bridged pods
//
// Each node has a default route, masquerades what leaves the pod network, and
// drops forwarded packets that conntrack finds invalid. The router knows no pod
// address, and discards in silence whatever it has no route for.
//
// A test reads:
//
//	func TestMain(m *testing.M) { lab.Main(m) }
//
//	func TestClientKeepsItsAddress(t *testing.T) {
//		l := lab.New(t, lab.Options{})
//		client := l.Node1.AddPod(t, "client")
//		web := l.Service("web", l.Node2.AddPod(t, "web-0").Serve(t, 8080))
//		l.Apply(t, web)
//		l.Node1.StartSluice(t)
//
//		reply := client.Await(t, lab.TCP, web.ClusterIP(lab.IPv6))
//		if reply.Source.Addr() != client.IPv6 { ... }
//	}
//
// A method that takes a TB fails it on error, and undoes its work when that TB
// ends; so subtests may share a lab. Labs share nothing, so tests may be
// parallel. Outside go test, call netlab.Isolate and then Run.
//
// The environment may hold:
//
//	SLUICE_BINARY        a prebuilt sluice; otherwise it is built from the checkout
//	SLUICE_LAB_PATIENCE  how long to wait for a condition (30s)
//	SLUICE_LAB_LOGS      if set, print whole logs, also when the test passes
package lab
