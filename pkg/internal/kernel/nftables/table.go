package nftables

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
)

// The values of skb->priority that the table obeys. It uses 0xf5000010 to 0xf5ffffff for its pools.
const (
	// EndpointTag, with an endpoint's number in its low bits, asks for a DNAT to that endpoint.
	EndpointTag = 0xf4000000
	// Refuse asks for a TCP reset, or an ICMP port unreachable.
	Refuse = 0xf5000001
	// Drop asks for the packet to be dropped.
	Drop = 0xf5000002
	// MaxNumber is the highest number of an endpoint.
	MaxNumber = 0xffffff
)

// Node holds the settings that apply to every Service.
type Node struct {
	MasqueradeAll bool
	Pods          model.PodDetector
	// NodePortAddresses are the local addresses that serve NodePorts, without those of loopback.
	NodePortAddresses []netip.Addr
}

// PoolID names the endpoints that a frontend draws from.
type PoolID struct {
	Port model.PortID
	Set  model.Set
}

// Frontend says how the table treats the flows to one address and port.
type Frontend struct {
	Kind          model.FrontendKind
	ExternalLocal bool
	// Pool is zero if the table should draw no endpoint for the frontend. It still masquerades the flows.
	Pool PoolID
}

// Table is the table "inet sluice" of one network namespace. Its Set and Delete methods only change memory, and Commit
// tells the kernel. It is safe for concurrent use.
type Table struct {
	log    *slog.Logger
	events *events

	mu       sync.Mutex
	socket   *socket
	routes   *netlink.Handle
	contents *contents
	// inStep is true while the kernel is known to hold the committed contents.
	inStep                     bool
	active, subscribed, closed bool
	tableErr, markerErr        error
}

// Open connects to the caller's network namespace, and changes nothing in it.
func Open(log *slog.Logger) (*Table, error) {
	s, err := openSocket()
	if err != nil {
		return nil, fmt.Errorf("open nftables: %w", err)
	}
	e, err := openEvents(s.port)
	if err != nil {
		s.close()
		return nil, fmt.Errorf("open nftables events: %w", err)
	}
	routes, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		s.close()
		e.close()
		return nil, fmt.Errorf("open route netlink: %w", err)
	}
	return &Table{log: log, events: e, socket: s, routes: routes, contents: newContents()}, nil
}

// Close releases the sockets, and leaves the table and the markers in place.
func (t *Table) Close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.closed = true
	t.socket.close()
	t.events.close()
	t.routes.Close()
}

// SetNode replaces the node's settings.
func (t *Table) SetNode(node Node) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.contents.setNode(node)
}

// SetEndpoint gives a number from 1 to MaxNumber its address, which other numbers may have too. With hairpin, a flow
// from that address to itself is masqueraded.
func (t *Table) SetEndpoint(number uint32, addr netip.AddrPort, hairpin bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.contents.setEndpoint(number, addr, hairpin)
}

// DeleteEndpoint forgets a number. New flows that still ask for it are dropped.
func (t *Table) DeleteEndpoint(number uint32) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.contents.deleteEndpoint(number)
}

// SetPool lists the endpoints to draw from. Only the positions that change are written. With refuse, new flows are
// refused; an empty pool without it leaves them untranslated, with priority 0.
func (t *Table) SetPool(id PoolID, numbers []uint32, refuse bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.contents.setPool(id, numbers, refuse)
}

// DeletePool forgets a pool. To a frontend that still names it, it is empty.
func (t *Table) DeletePool(id PoolID) { t.SetPool(id, nil, false) }

// SetFrontend adds or changes a frontend. A NodePort has the unspecified address of its family.
func (t *Table) SetFrontend(protocol model.Protocol, addr netip.AddrPort, f Frontend) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.contents.setFrontend(protocol, addr, f)
}

// DeleteFrontend forgets a frontend.
func (t *Table) DeleteFrontend(protocol model.Protocol, addr netip.AddrPort) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.contents.deleteFrontend(protocol, addr)
}

// Reset forgets the node's settings and all endpoints, pools and frontends. The kernel's table is left alone, even by
// Watch, until the next Commit replaces it. The markers stay as they are.
func (t *Table) Reset() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.contents = newContents()
	t.inStep = false
}

// Commit sends what has changed as one transaction. It writes the whole table anew, also all at once, the first
// time, after a failure or a Reset, when a set has more than doubled, and when the kernel refuses the changes.
func (t *Table) Commit() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closed {
		return net.ErrClosed
	}
	if !t.inStep || !t.contents.fits() {
		t.contents.settle()
		return t.rewrite()
	}
	changes := t.contents.changes()
	t.contents.settle()
	if changes.isEmpty() {
		return nil
	}
	if err := t.apply(changes); err != nil {
		t.log.Warn("the nftables table is not as sluice left it: replacing it", "error", err)
		return t.replace()
	}
	return nil
}

// SetActive adds or removes the marker routes. Without them the table does nothing to new flows, but its base chains
// keep conntrack translating those that exist.
func (t *Table) SetActive(active bool) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closed {
		return net.ErrClosed
	}
	t.active = active
	switch {
	case active:
		_, t.markerErr = addMarkers(t.routes)
	case anyMarker(t.routes):
		t.markerErr = removeMarkers(t.routes)
	default:
		t.markerErr = nil
	}
	return t.markerErr
}

// Err returns why the last attempt to write the table or the markers failed, or nil if neither did.
func (t *Table) Err() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return errors.Join(t.tableErr, t.markerErr)
}
