package datapath

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"time"

	"github.com/cilium/ebpf"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/conntrack"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

// kernel implements contract.Kernel.
type kernel struct {
	control
	sockets, heartbeat *ebpf.Map
	conntrack          *conntrack.Table
	crafter            crafter
	log                *slog.Logger
}

func (k *kernel) open(loaded *ebpf.Collection, options Options) (err error) {
	k.control, k.log = control{loaded.Programs[bpf.CProgSluiceControl]}, options.Log
	k.sockets, k.heartbeat = loaded.Maps[bpf.CMapSockets], loaded.Maps[bpf.CMapHeartbeat]
	k.crafter, err = newCrafter(options.Mark)
	return err
}

func (k *kernel) close() {
	k.crafter.close()
	if k.conntrack != nil {
		_ = k.conntrack.Close()
	}
}

func relayFlow(flow *bpf.CFlow) contract.Flow {
	f := contract.Flow{
		ID: idOf(flow), Port: model.PortID(flow.PortId), Set: model.Set(flow.Set),
		InKernel: bpf.CCarrier(flow.Carrier) != bpf.CCarrierCARRIER_RELAY, Clashed: flow.Clashed,
	}
	f.Client, f.Frontend = legEnds(flow, outerLeg)
	f.Source, f.Endpoint = legEnds(flow, middleLeg)
	return f
}

func (k *kernel) Find(protocol model.Protocol, from, to netip.AddrPort) (contract.Flow, error) {
	message := bpf.CMessage{Call: bpf.CCall{Tuple: toTuple(protocol, from, to)}}
	if err := k.call(bpf.COperationOP_FIND, &message); err != nil {
		return contract.Flow{}, err
	}
	return relayFlow(&message.Flow), nil
}

func (k *kernel) Connect(id contract.FlowID, endpoint netip.AddrPort) (netip.AddrPort, error) {
	message := bpf.CMessage{Call: bpf.CCall{Endpoint: toEndpoint(endpoint)}}
	if err := k.on(id, bpf.COperationOP_CONNECT, &message); err != nil {
		return netip.AddrPort{}, err
	}
	source, _ := legEnds(&message.Flow, middleLeg)
	return source, nil
}

func (k *kernel) Branch(id contract.FlowID, endpoint netip.AddrPort) (contract.Flow, error) {
	message := bpf.CMessage{Call: bpf.CCall{Endpoint: toEndpoint(endpoint)}}
	if err := k.on(id, bpf.COperationOP_BRANCH, &message); err != nil {
		return contract.Flow{}, err
	}
	return relayFlow(&message.Flow), nil
}

var outcomes = map[bpf.COutcome]contract.Outcome{
	bpf.COutcomeOUTCOME_WAITING:   contract.Waiting,
	bpf.COutcomeOUTCOME_TAKEN:     contract.Taken,
	bpf.COutcomeOUTCOME_LOCALHOST: contract.StaysLocalhost,
	bpf.COutcomeOUTCOME_HANDSHAKE: contract.StaysHandshake,
	bpf.COutcomeOUTCOME_MSS:       contract.StaysMSS,
	bpf.COutcomeOUTCOME_OPTIONS:   contract.StaysOptions,
	bpf.COutcomeOUTCOME_CLOSING:   contract.StaysClosing,
}

func (k *kernel) Offer(id contract.FlowID, drain contract.Drain) (contract.Outcome, error) {
	message := bpf.CMessage{Call: bpf.CCall{Drain: [2]bool{drain.Client, drain.Endpoint}, EndpointFirst: drain.EndpointFirst}}
	if err := k.on(id, bpf.COperationOP_OFFER, &message); err != nil {
		return "", err
	}
	for side, reopen := range message.Call.Reopen {
		if reopen {
			k.send(windowUpdate(&message.Flow, bpf.CSide(side)))
		}
	}
	return outcomes[bpf.COutcome(message.Call.Outcome)], nil
}

// send is for segments whose loss TCP or the next sweep makes up for.
func (k *kernel) send(s segment) {
	if err := k.crafter.send(s); err != nil {
		k.log.Debug("cannot send a segment", "to", s.to, "error", err)
	}
}

// Settle also tells conntrack of the hand-off. The outer leg no longer passes
// netfilter, unless it starts on the node, and the middle leg may do so only now and then.
func (k *kernel) Settle(id contract.FlowID) error {
	var message bpf.CMessage
	if err := k.on(id, bpf.COperationOP_DESCRIBE, &message); err != nil {
		return err
	}
	err := k.conntrack.Loosen(legEnds(&message.Flow, middleLeg))
	if !message.Flow.FromNode {
		client, frontend := legEnds(&message.Flow, outerLeg)
		err = errors.Join(err, k.conntrack.Delete(model.TCP, client, frontend))
	}
	return errors.Join(err, k.on(id, bpf.COperationOP_SETTLE, &message))
}

func (k *kernel) Close(id contract.FlowID) error {
	return k.on(id, bpf.COperationOP_CLOSE, new(bpf.CMessage))
}

func pinMessage(port model.PortID, client netip.Addr) bpf.CMessage {
	return bpf.CMessage{Call: bpf.CCall{Tuple: bpf.CTuple{Src: toAddress(client)}, Decision: bpf.CDecision{PortId: uint64(port)}}}
}

func (k *kernel) Pinned(port model.PortID, client netip.Addr) (netip.AddrPort, bool) {
	message := pinMessage(port, client)
	if k.call(bpf.COperationOP_PINNED, &message) != nil {
		return netip.AddrPort{}, false
	}
	return fromEndpoint(message.Call.Endpoint), true
}

func (k *kernel) Pin(port model.PortID, client netip.Addr, endpoint netip.AddrPort) error {
	message := pinMessage(port, client)
	message.Call.Endpoint = toEndpoint(endpoint)
	return k.call(bpf.COperationOP_PIN, &message)
}

func (k *kernel) Steer(family model.Family, sockets contract.Sockets) error {
	first := uint32(familyIndex(family)) * uint32(bpf.CRelaySocketSOCKETS_PER_FAMILY)
	// The listener comes last, because eBPF takes it as the sign that all are there.
	for _, socket := range []struct {
		role bpf.CRelaySocket
		fd   int
	}{
		{bpf.CRelaySocketSOCKET_CLIENTS, sockets.Clients},
		{bpf.CRelaySocketSOCKET_ENDPOINTS, sockets.Endpoints},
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
