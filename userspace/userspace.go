// Package userspace is the Go data plane: the sockets that eBPF steers flows to.
// It knows nothing of Kubernetes, and is of use only to the sluice daemon.
package userspace

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/userspace/internal/balance"
	"github.com/sluice-proxy/sluice/userspace/internal/dns"
	"github.com/sluice-proxy/sluice/userspace/internal/gate"
	"github.com/sluice-proxy/sluice/userspace/internal/meter"
	"github.com/sluice-proxy/sluice/userspace/internal/poll"
	"github.com/sluice-proxy/sluice/userspace/internal/sock"
	"github.com/sluice-proxy/sluice/userspace/internal/tcp"
	"github.com/sluice-proxy/sluice/userspace/internal/udp"
)

const (
	// mostLoops caps the default number of TCP event loops. A few are enough, since most flows are soon handed off.
	mostLoops = 8
	// spareDescriptors are left to the rest of the daemon.
	spareDescriptors = 256
	// lateArrivals is how long handshakes and datagrams may still be under way once the lane has closed.
	lateArrivals = 50 * time.Millisecond
	drainCheck   = 10 * time.Millisecond
)

type plane struct {
	contract.Names
	config   contract.Config
	registry *balance.Registry
	resolver *dns.Resolver
	gate     *gate.Gate
	tcp      *tcp.Server
	udp      *udp.Server
	// namespace is nil until it is needed or imported.
	namespace *sock.Namespace
	loops     []*poll.Loop
	running   bool
}

// New returns a relay that holds no socket yet.
func New(config contract.Config) (contract.Relay, error) {
	config = withDefaults(config)
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
		return nil, fmt.Errorf("read the limit on open files: %w", err)
	}
	descriptors := int(min(limit.Cur, 1<<20))
	p := &plane{config: config, gate: gate.New(config.Kernel, config.MaxDelay, config.Log)}
	p.resolver = dns.NewResolver(config.DNS, config.DNSCache, p.gate.Behind, config.Log)
	p.Names = p.resolver
	p.registry = balance.NewRegistry(config.Kernel, p.gate.Behind, config.Log)
	p.tcp = tcp.NewServer(config, p.registry, p.gate, p.resolver, descriptors-min(spareDescriptors, descriptors/2))
	p.udp = udp.NewServer(config, p.registry, p.resolver)
	for range config.Loops + 1 {
		loop, err := poll.New()
		if err != nil {
			p.Release()
			return nil, err
		}
		p.loops = append(p.loops, loop)
	}
	p.udp.Attach(p.loops[0], p.gate)
	p.tcp.Attach(p.loops[1:])
	return p, nil
}

func withDefaults(config contract.Config) contract.Config {
	if len(config.DialTimeouts) == 0 {
		config.DialTimeouts = contract.DefaultDialTimeouts()
	}
	config.UDPIdle = cmp.Or(config.UDPIdle, contract.DefaultUDPIdle)
	config.UDPFlows = cmp.Or(config.UDPFlows, contract.DefaultUDPFlows)
	config.HandoffDelay = cmp.Or(config.HandoffDelay, contract.DefaultHandoffDelay)
	config.MaxDelay = cmp.Or(config.MaxDelay, contract.DefaultMaxDelay)
	config.Loops = cmp.Or(config.Loops, min(runtime.GOMAXPROCS(0), mostLoops))
	return config
}

func (p *plane) SetNode(node *model.Node) error { return p.resolver.SetNode(node) }

func (p *plane) Apply(services []*model.Service) []model.Failure {
	for _, service := range services {
		p.registry.Apply(service)
	}
	return p.resolver.Apply(services)
}

// Prune only tells the resolver that the Services are complete. The relay inherits no Services from an earlier daemon,
// so it has none to remove.
func (p *plane) Prune() error { return p.resolver.Prune() }

func (p *plane) Namespace() (int, error) {
	if p.namespace == nil {
		var err error
		if p.namespace, err = sock.NewNamespace(); err != nil {
			return 0, err
		}
	}
	return int(p.namespace.FD()), nil
}

func (p *plane) Start() error {
	if _, err := p.Namespace(); err != nil {
		return err
	}
	frames, err := p.namespace.OpenFrames()
	if err != nil {
		return err
	}
	p.config.Kernel.UseFrames(int(frames))
	if err := errors.Join(p.tcp.Start(p.namespace), p.udp.Start(p.namespace), p.resolver.Adopt(time.Now())); err != nil {
		return err
	}
	for _, family := range model.Families() {
		// A kernel without IPv6 has no such traffic for the relay.
		err := p.listen(family)
		if family == model.IPv6 && errors.Is(err, unix.EAFNOSUPPORT) {
			continue
		}
		if err != nil {
			return err
		}
	}
	p.Resume()
	return nil
}

func (p *plane) listen(family model.Family) error {
	listener, err := p.tcp.Listen(family)
	if err != nil {
		return err
	}
	node, relay, err := p.udp.Listen(family)
	if err != nil {
		return err
	}
	return p.config.Kernel.Steer(family, contract.Sockets{Listener: int(listener), Node: node, Relay: relay})
}

func (p *plane) Resume() {
	p.tcp.Resume()
	p.gate.Enable()
	for _, loop := range p.loops {
		loop.Start()
	}
	p.running = true
}

func (p *plane) Pause() {
	for _, loop := range p.loops {
		loop.Stop()
	}
	p.running = false
}

func (p *plane) Release() {
	p.Pause()
	p.gate.Yield()
	p.tcp.Close()
	p.udp.Close()
	for _, loop := range p.loops {
		loop.Close()
	}
	p.loops = nil
	// The goroutines of DNS connections may open sockets in the namespace until they end, so close it after them.
	if namespace := p.namespace; namespace != nil {
		p.namespace = nil
		go func() {
			p.tcp.Wait()
			namespace.Close()
		}()
	}
}

func (p *plane) Vacate(ctx context.Context) {
	if p.running {
		p.gate.Close()
		p.drain(ctx)
	}
}

func (p *plane) Shutdown(ctx context.Context) {
	if p.running {
		p.Vacate(ctx)
		p.Pause()
		p.tcp.Reset()
	}
	p.Release()
	p.tcp.Wait()
}

func (p *plane) drain(ctx context.Context) {
	wait := lateArrivals
	for p.tcp.Hurry(); ; wait = drainCheck {
		select {
		case <-ctx.Done():
			return
		case <-time.After(wait):
		}
		if p.tcp.Active() == 0 {
			return
		}
	}
}

func (p *plane) Stats() contract.Stats {
	now := time.Now()
	stats := meter.Sum(append(p.tcp.Meters(), p.udp.Meter())...)
	stats.DNS = p.resolver.Stats()
	p.tcp.AddTo(&stats)
	p.udp.AddTo(&stats)
	p.gate.AddTo(&stats, now)
	p.registry.AddTo(&stats, now)
	return stats
}
