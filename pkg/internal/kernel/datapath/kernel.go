package datapath

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/cilium/ebpf"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/conntrack"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/format1"
)

// kernel implements contract.Kernel.
type kernel struct {
	control
	sockets, heartbeat, behind *ebpf.Map
	conntrack                  *conntrack.Table
	events                     handshakeEvents
	sender                     sender
	log                        *slog.Logger
	// nodeMoves tells the Writer of the endpoints that retries have moved the node's own clients to.
	nodeMoves chan bpf.CTarget
	// format1 is nil unless flows of that format remain.
	format1   atomic.Pointer[format1.Table]
	inherited inheritedFlows
}

func (k *kernel) open(loaded *ebpf.Collection, log *slog.Logger) error {
	const pendingMoves = 64
	k.control, k.log = control{loaded.Programs[bpf.CProgSluiceControl]}, log
	k.sockets, k.heartbeat = loaded.Maps[bpf.CMapRelaySockets], loaded.Maps[bpf.CMapRelayHeartbeat]
	k.behind = loaded.Maps[bpf.CMapRelayBehind]
	k.nodeMoves = make(chan bpf.CTarget, pendingMoves)
	return errors.Join(k.events.open(loaded.Maps[bpf.CMapHandshakes]), k.sender.open())
}

func (k *kernel) close() {
	k.events.close()
	k.sender.close()
	if k.conntrack != nil {
		k.conntrack.Close()
	}
	if old := k.format1.Swap(nil); old != nil {
		old.Close()
	}
}

func (k *kernel) Find(protocol model.Protocol, from, to netip.AddrPort) (contract.Flow, error) {
	message := bpf.CMessage{Call: bpf.CCall{Tuple: toTuple(protocol, from, to)}}
	if err := k.call(bpf.COperationOP_FIND, &message); err != nil {
		return contract.Flow{}, err
	}
	flow := relayFlow(&message.Flow)
	if protocol == model.UDP && flow.IsLocalhost() && !flow.Endpoint.IsValid() {
		if source, endpoint, found := k.inherited.take(flow.Client, flow.Frontend); found {
			_ = k.connect(&flow, source, endpoint) // after an error, the relay picks a new endpoint
		}
	}
	return flow, nil
}

func (k *kernel) Connect(flow *contract.Flow, endpoint netip.AddrPort) error {
	source, err := sourceOnNode(flow.IsLocalhost(), endpoint)
	if err != nil {
		return err
	}
	return k.connect(flow, source, endpoint)
}

func (k *kernel) connect(flow *contract.Flow, source, endpoint netip.AddrPort) error {
	message := aimedAt(endpoint)
	message.Call.Tuple = toTuple(model.UDP, source, endpoint)
	if err := k.on(flow.ID, bpf.COperationOP_CONNECT, &message); err != nil {
		return err
	}
	*flow = relayFlow(&message.Flow)
	return nil
}

func (k *kernel) Branch(trunk *contract.Flow, endpoint netip.AddrPort) (contract.Flow, error) {
	source, err := sourceOnNode(trunk.FromNode, endpoint)
	if err != nil {
		return contract.Flow{}, err
	}
	message := aimedAt(endpoint)
	message.Call.Tuple = toTuple(model.UDP, source, endpoint)
	if err := k.on(trunk.ID, bpf.COperationOP_BRANCH, &message); err != nil {
		return contract.Flow{}, err
	}
	return relayFlow(&message.Flow), nil
}

func aimedAt(endpoint netip.AddrPort) (message bpf.CMessage) {
	message.Call.Decision.Target.Endpoint = toEndpoint(endpoint)
	return message
}

// sourceOnNode returns the source address that a socket of the node would use to reach endpoint, or the zero value
// unless needed. Its port is zero, which asks eBPF to reserve one.
func sourceOnNode(needed bool, endpoint netip.AddrPort) (netip.AddrPort, error) {
	if !needed {
		return netip.AddrPort{}, nil
	}
	// Connecting a UDP socket looks up the route, and sends nothing.
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(endpoint))
	if err != nil {
		return netip.AddrPort{}, err
	}
	defer conn.Close()
	local, _ := conn.LocalAddr().(*net.UDPAddr)
	return netip.AddrPortFrom(local.AddrPort().Addr().Unmap().WithZone(""), 0), nil
}

var outcomes = map[bpf.COutcome]contract.Outcome{
	bpf.COutcomeOUTCOME_WAITING:    contract.Waiting,
	bpf.COutcomeOUTCOME_TAKEN:      contract.Taken,
	bpf.COutcomeOUTCOME_LOCALHOST:  contract.StaysLocalhost,
	bpf.COutcomeOUTCOME_FRAGMENTED: contract.StaysFragmented,
	bpf.COutcomeOUTCOME_CLOSING:    contract.StaysClosing,
}

func (k *kernel) Offer(id contract.FlowID, drain contract.Drain) (contract.Outcome, error) {
	if id, old, err := k.inFormat1(id); err != nil {
		return "", err
	} else if old != nil {
		return old.Offer(id)
	}
	var message bpf.CMessage
	message.Call.Drain, message.Call.EndpointFirst = [2]bool{drain.Client, drain.Endpoint}, drain.EndpointFirst
	if err := k.on(id, bpf.COperationOP_OFFER, &message); err != nil {
		return "", err
	}
	for side, reopen := range message.Call.Reopen {
		if reopen {
			k.send(&message.Flow, windowUpdate(&message.Flow, bpf.CSide(side)))
		}
	}
	// If this fails, the connection stays in the relay until a later offer succeeds.
	if message.Call.NeedsLoosening && k.loosen(id, &message.Flow.Legs[originalLeg]) == nil {
		return k.Offer(id, drain)
	}
	return outcomes[bpf.COutcome(message.Call.Outcome)], nil
}

func (k *kernel) Close(id contract.FlowID) error {
	if id, old, err := k.inFormat1(id); err != nil {
		return err
	} else if old != nil {
		return old.End(id)
	}
	return k.on(id, bpf.COperationOP_CLOSE, new(bpf.CMessage))
}

// inFormat1 returns the old table, and the ID there, for a flow of format 1. For any other it returns no table.
func (k *kernel) inFormat1(id contract.FlowID) (contract.FlowID, *format1.Table, error) {
	id, isOld := id.Format1()
	if !isOld {
		return id, nil, nil
	}
	old := k.format1.Load()
	if old == nil {
		return id, nil, contract.ErrNoFlow
	}
	return id, old, nil
}

// send sends a segment and only logs a failure, since TCP or the next sweep makes up for a lost one.
func (k *kernel) send(flow *bpf.CFlow, s segment) {
	route := routeTo(flow, s.to)
	if err := k.sender.sendFrame(&route, s.header()); err != nil {
		k.log.Debug("cannot send a segment", "to", route.To, "error", err)
	}
}

func pinMessage(port model.PortID, client netip.Addr) (message bpf.CMessage) {
	message.Call.Tuple.Src, message.Call.Decision.Target.PortId = toAddress(client), uint64(port)
	return message
}

func (k *kernel) Pinned(port model.PortID, client netip.Addr) (netip.AddrPort, bool) {
	message := pinMessage(port, client)
	if k.call(bpf.COperationOP_PINNED, &message) != nil {
		return netip.AddrPort{}, false
	}
	return fromEndpoint(message.Call.Decision.Target.Endpoint), true
}

func (k *kernel) Pin(port model.PortID, client netip.Addr, endpoint netip.AddrPort) error {
	message := pinMessage(port, client)
	message.Call.Decision.Target.Endpoint = toEndpoint(endpoint)
	return k.call(bpf.COperationOP_PIN, &message)
}

func (k *kernel) Avoid(port model.PortID, endpoint netip.AddrPort, client netip.Addr, duration time.Duration) {
	message := aimedAt(endpoint)
	message.Call.Decision.Target.PortId, message.Call.Milliseconds = uint64(port), uint32(duration.Milliseconds())
	message.Call.Everyone = !client.IsValid()
	if client.IsValid() {
		message.Call.Tuple.Src = toAddress(client)
	}
	if err := k.call(bpf.COperationOP_AVOID, &message); err != nil {
		k.log.Warn("cannot keep direct flows from a failing endpoint", "error", err)
	}
}

func (k *kernel) Draw(port model.PortID, set model.Set, client netip.Addr, failed netip.AddrPort) (netip.AddrPort, bool) {
	message := pinMessage(port, client)
	target := &message.Call.Decision.Target
	target.Set, target.Endpoint = uint8(set), toEndpoint(failed)
	if k.call(bpf.COperationOP_DRAW, &message) != nil {
		return netip.AddrPort{}, false
	}
	return fromEndpoint(target.Endpoint), true
}

func (k *kernel) UseFrames(fd int) { k.sender.useFrames(fd) }

func (k *kernel) Steer(family model.Family, sockets contract.Sockets) error {
	first := uint32(familyIndex(family)) * uint32(bpf.CRelaySocketSOCKETS_PER_FAMILY)
	// The listener comes last, because eBPF checks only for it to decide that all the relay's sockets are in the map.
	for _, socket := range []struct {
		role bpf.CRelaySocket
		fd   int
	}{
		{bpf.CRelaySocketSOCKET_CLIENTS, sockets.Relay.Clients},
		{bpf.CRelaySocketSOCKET_ENDPOINTS, sockets.Relay.Endpoints},
		{bpf.CRelaySocketSOCKET_NODE_CLIENTS, sockets.Node.Clients},
		{bpf.CRelaySocketSOCKET_NODE_ENDPOINTS, sockets.Node.Endpoints},
		{bpf.CRelaySocketSOCKET_LISTENER, sockets.Listener},
	} {
		if err := k.sockets.Put(first+uint32(socket.role), uint64(socket.fd)); err != nil {
			return fmt.Errorf("steer %s traffic to the relay: %w", family, err)
		}
	}
	return nil
}

func (k *kernel) Beat(valid time.Duration) {
	var until uint64
	if valid > 0 {
		until = kernelTime() + uint64(valid)
	}
	if err := k.heartbeat.Put(uint32(0), until); err != nil {
		k.log.Error("cannot write the relay's heartbeat", "error", err)
	}
}

func (k *kernel) SetBehind(behind bool) {
	if err := k.behind.Put(uint32(0), uint32(count(behind))); err != nil {
		k.log.Error("cannot tell eBPF whether the relay keeps up", "error", err)
	}
}
