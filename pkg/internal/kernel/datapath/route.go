package datapath

import (
	"unsafe"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

// relayFlow is the relay's view of a record.
func relayFlow(flow *bpf.CFlow) contract.Flow {
	// A UDP flow has no TCP timestamps, so note_dns_reply uses that field to say that a reply has reached the pod.
	reachedPod := flow.Sides[endpointSide].Peer.Timestamp != 0
	f := contract.Flow{
		ID: idOf(flow), Port: model.PortID(flow.Target.PortId), Set: model.Set(flow.Target.Set),
		Attempt: flow.Attempt, LastAttempt: flow.LastAttempt,
		FromNode: flow.FromNode, Rescued: flow.Rescued, InKernel: bpf.CCarrier(flow.Carrier) != bpf.CCarrierCARRIER_RELAY,
		Held: bpf.CStage(flow.Stage) == bpf.CStageSTAGE_HELD, Proxy: model.ProxyVersion(flow.Target.ProxyVersion),
		Link: flow.Captures[clientSide].Ifindex, ReachedPod: reachedPod,
		ToClient: routeTo(flow, clientSide), ToEndpoint: routeTo(flow, endpointSide),
	}
	f.Client, f.Frontend = legEnds(flow, originalLeg)
	if flow.Target.Number != 0 {
		f.Endpoint = fromEndpoint(flow.Target.Endpoint)
	}
	return f
}

// routeTo returns the addresses and the label of a packet that the relay sends to one peer in the other's name.
func routeTo(flow *bpf.CFlow, receiver bpf.CSide) contract.Route {
	sender := endpointSide - receiver
	// tc captures the packets of the node's own clients after the DNAT, so the relay must use the translated tuple.
	// Where the relay dials from the node, as for a localhost NodePort, there is no DNAT and the client's side keeps
	// the original.
	leg := originalLeg
	if flow.FromNode && (receiver == endpointSide || !flow.DialsFromNode) {
		leg = translatedLeg
	}
	label := bpf.CLabel{
		Magic: uint8(bpf.CLabelKindLABEL_MAGIC), Side: uint8(sender), Slot: flow.Slot, Generation: flow.Generation,
	}
	route := contract.Route{
		OnNode: flow.DialsFromNode, MTU: flow.Captures[receiver].Mtu,
		Transmits: (receiver == endpointSide) == flow.FromNode, Label: toLabel(label),
	}
	// Before a peer has been heard from, its packets are expected on the client's link.
	if route.MTU == 0 {
		route.MTU = flow.Captures[clientSide].Mtu
	}
	route.From, route.To = legEnds(flow, leg)
	if receiver == clientSide {
		route.From, route.To = route.To, route.From
	}
	return route
}

func toLabel(label bpf.CLabel) contract.Label { return *(*contract.Label)(unsafe.Pointer(&label)) }
