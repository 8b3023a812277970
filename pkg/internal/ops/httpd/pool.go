// Package httpd runs the daemon's HTTP servers: with timeouts and limits, on
// addresses that may be taken for a while, and on sockets that pass from one
// daemon to the next.
package httpd

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"time"
)

// retryEvery is how often an address that is taken is tried again.
const retryEvery = time.Second

// Site is what one address serves.
type Site struct {
	// Name says what the site is for, in a fault.
	Name    string
	Handler http.Handler
	// OneFamily keeps an unspecified address from serving the other family too.
	OneFamily bool
}

// Fault says that a site cannot listen.
type Fault struct {
	Site string
	Err  error
}

func (f Fault) Error() string { return fmt.Sprintf("serve %s: %v", f.Site, f.Err) }
func (f Fault) Unwrap() error { return f.Err }

// Pool keeps a set of sites served while it is open. It starts closed.
type Pool struct {
	log     *slog.Logger
	onFault func(Fault)
	conns   *conns

	mu      sync.Mutex
	open    bool
	sites   map[netip.AddrPort]Site
	servers map[netip.AddrPort]*server
	faults  map[netip.AddrPort]Fault
	retry   *time.Timer
}

// NewPool returns a pool that calls onFault once each time a site begins to fail.
// onFault must not call the pool.
func NewPool(log *slog.Logger, onFault func(Fault)) *Pool {
	return &Pool{log: log, onFault: onFault, conns: newConns(), servers: map[netip.AddrPort]*server{}}
}

// Set replaces the sites. An address that stays keeps its socket.
func (p *Pool) Set(sites map[netip.AddrPort]Site) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sites = sites
	p.reconcile(nil)
}

// Open starts serving, on the inherited listener of an address where there is
// one. It closes the inherited listeners that it has no use for.
func (p *Pool) Open(inherited Listeners) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.open = true
	p.reconcile(inherited)
}

// Close stops listening. Requests that were accepted are still answered.
func (p *Pool) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.open = false
	p.reconcile(nil)
}

// Drain waits until a pool that is closed for good has answered what it accepted,
// and reports whether that happened in time.
func (p *Pool) Drain(timeout time.Duration) bool {
	drained := make(chan struct{})
	go func() {
		p.conns.busy.Wait()
		close(drained)
	}()
	select {
	case <-drained:
		return true
	case <-time.After(timeout):
		return false
	}
}

// Faults returns the sites that cannot listen, in the order of their addresses.
func (p *Pool) Faults() []Fault {
	p.mu.Lock()
	defer p.mu.Unlock()
	var faults []Fault
	for _, addr := range slices.SortedFunc(maps.Keys(p.faults), netip.AddrPort.Compare) {
		faults = append(faults, p.faults[addr])
	}
	return faults
}

// Export returns a copy of each listening socket. The pool goes on serving.
func (p *Pool) Export() (Listeners, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	exported := Listeners{}
	for addr, server := range p.servers {
		listener, err := Duplicate(server.listener)
		if err != nil {
			exported.Close()
			return nil, fmt.Errorf("copy the listener on %s: %w", addr, err)
		}
		exported[addr] = listener
	}
	return exported, nil
}

func (p *Pool) reconcile(inherited Listeners) {
	wanted := p.sites
	if !p.open {
		wanted = nil
	}
	// Unwanted sockets are closed first, since a wildcard listener would keep a specific address from binding its port.
	for addr, server := range p.servers {
		if _, keep := wanted[addr]; !keep {
			server.stop()
			delete(p.servers, addr)
		}
	}
	for addr, listener := range inherited {
		if _, keep := wanted[addr]; !keep || p.servers[addr] != nil {
			_ = listener.Close()
		}
	}
	faults := map[netip.AddrPort]Fault{}
	for addr, site := range wanted {
		if err := p.serve(addr, site, inherited[addr]); err != nil {
			faults[addr] = Fault{Site: site.Name, Err: err}
		}
	}
	p.report(faults)
}

func (p *Pool) serve(addr netip.AddrPort, site Site, inherited net.Listener) error {
	if running := p.servers[addr]; running != nil {
		running.handler.Store(&site.Handler)
		return nil
	}
	listener, err := listen(addr, site.OneFamily, inherited)
	if failed, ok := errors.AsType[*net.OpError](err); ok {
		err = failed.Err
	}
	if err != nil {
		return fmt.Errorf("listen on %s: %w", addr, err)
	}
	p.servers[addr] = startServer(listener, site.Handler, p.conns, p.log)
	return nil
}

// report announces the faults that are new, and arranges another try.
func (p *Pool) report(faults map[netip.AddrPort]Fault) {
	for addr, fault := range faults {
		if _, known := p.faults[addr]; !known {
			p.onFault(fault)
		}
	}
	for addr, fault := range p.faults {
		if p.servers[addr] != nil {
			p.log.Info("listening after all", "site", fault.Site, "address", addr)
		}
	}
	p.faults = faults
	if len(faults) > 0 && p.retry == nil {
		p.retry = time.AfterFunc(retryEvery, func() {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.retry = nil
			p.reconcile(nil)
		})
	}
}
