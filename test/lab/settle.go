package lab

import (
	"fmt"
	"sync"
)

// markerPort is where Outside serves the Services that Settle makes.
const markerPort = 9

// marker is what Settle needs. It is made on first use.
type marker struct {
	mu      sync.Mutex
	server  *Server
	clients []*Pod // one for each node
}

// Settle waits until every running proxy serves the Services and slices applied
// so far. It applies one more Service, "settle-N", waits for that to answer a
// pod named "settle-NODE" on each node, and deletes it. Those few flows show in
// the metrics. Pods, policies and Nodes arrive by other watches, and may lag.
func (l *Lab) Settle(t TB) {
	t.Helper()
	m := &l.marker
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.server == nil {
		scope := lasting{t, l.owner}
		m.server = l.Outside.Serve(scope, markerPort)
		for _, node := range l.Nodes {
			m.clients = append(m.clients, node.AddPodWith(scope, "settle-"+node.Name(), PodOptions{Namespace: "settle"}))
		}
	}
	service := l.Service("", m.server)
	service.Name, service.Namespace = fmt.Sprintf("settle-%d", service.number), "settle"
	service.Spec.Ports = service.Spec.Ports[:1]
	l.Apply(t, service)
	for _, client := range m.clients {
		if !client.Node.proxied() {
			continue
		}
		for _, family := range Families {
			client.Await(t, TCP, service.ClusterIP(family))
		}
	}
	l.Delete(t, service)
}

// lasting reports to one TB, but cleans up when another ends.
type lasting struct {
	TB
	owner TB
}

func (l lasting) Cleanup(f func()) { l.owner.Cleanup(f) }
