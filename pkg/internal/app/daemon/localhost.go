package daemon

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostcheck"
)

const localhostPoll = 3 * time.Second

// localhostPorts finds the localhost NodePorts on which a host process listens, for warnings and metrics only. eBPF
// checks for such a socket at each new flow, and leaves the flow to it.
type localhostPorts struct {
	warn func(reason, message string)
	log  *slog.Logger

	mu       sync.Mutex
	node     *model.Node
	services map[model.ServiceName][]localhostPort
	held     map[localhostPort]bool
	counts   map[model.Family]contract.Localhost
}

type localhostPort struct {
	service  model.ServiceName
	protocol model.Protocol
	addr     netip.AddrPort
}

var loopbacks = map[model.Family]netip.Addr{model.IPv4: netip.MustParseAddr("127.0.0.1"), model.IPv6: netip.IPv6Loopback()}

func newLocalhostPorts(warn func(reason, message string), log *slog.Logger) *localhostPorts {
	return &localhostPorts{warn: warn, log: log, node: new(model.Node), services: map[model.ServiceName][]localhostPort{}}
}

func (l *localhostPorts) SetNode(node *model.Node) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.node = node
	return nil
}

func (l *localhostPorts) Apply(services []*model.Service) []model.Failure {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, service := range services {
		delete(l.services, service.Name)
		for _, port := range service.Ports {
			for _, frontend := range port.Frontends {
				if frontend.Kind == model.NodePort && port.Key.Protocol != model.SCTP {
					addr := netip.AddrPortFrom(loopbacks[port.Key.Family], frontend.Addr.Port())
					l.services[service.Name] = append(l.services[service.Name],
						localhostPort{service.Name, port.Key.Protocol, addr})
				}
			}
		}
	}
	return nil
}

func (*localhostPorts) Prune() error { return nil }

func (l *localhostPorts) run(ctx context.Context) {
	ticker := time.NewTicker(localhostPoll)
	defer ticker.Stop()
	for {
		if err := l.check(); err != nil {
			l.log.Warn("cannot list the node's listeners", "error", err)
		}
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
	}
}

func (l *localhostPorts) wanted() []localhostPort {
	l.mu.Lock()
	defer l.mu.Unlock()
	ports := slices.Concat(slices.Collect(maps.Values(l.services))...)
	return slices.DeleteFunc(ports, func(p localhostPort) bool { return !l.node.ServesNodePorts(p.addr.Addr()) })
}

func (l *localhostPorts) check() (err error) {
	var listeners []hostcheck.Listener
	ports := l.wanted()
	if len(ports) > 0 {
		if listeners, err = hostcheck.LoopbackListeners(); err != nil {
			return err
		}
	}
	held, counts := map[localhostPort]bool{}, map[model.Family]contract.Localhost{}
	for family, earlier := range l.counts {
		counts[family] = contract.Localhost{Conflicts: earlier.Conflicts}
	}
	for _, port := range ports {
		family := model.FamilyOf(port.addr.Addr())
		count := counts[family]
		if slices.ContainsFunc(listeners, func(l hostcheck.Listener) bool { return l.Holds(port.protocol, port.addr) }) {
			held[port] = true
			count.Held++
		} else {
			count.Served++
		}
		if held[port] && !l.held[port] {
			count.Conflicts++
			l.warn("LocalhostPortHeld", fmt.Sprintf("a host process listens on %s %s, so %s is not served there "+
				"until it stops", port.protocol, port.addr, port.service))
		}
		counts[family] = count
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.held, l.counts = held, counts
	return nil
}

func (l *localhostPorts) addTo(stats *contract.Stats) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for family, figures := range stats.Localhost {
		found := l.counts[family]
		figures.Served, figures.Held, figures.Conflicts = found.Served, found.Held, found.Conflicts
		stats.Localhost[family] = figures
	}
}
