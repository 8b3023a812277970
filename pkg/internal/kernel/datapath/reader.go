package datapath

import (
	"bytes"
	"cmp"
	"errors"
	"slices"

	"github.com/cilium/ebpf"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/nftables"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/store"
)

// Reader reads the maps for operators. It needs no daemon.
type Reader struct {
	maps    map[string]*ebpf.Map
	control control
	current *store.Current
	// names remembers the Service ports that have been looked up.
	names map[uint64]string
}

// OpenReader opens the node's current maps. It returns store.ErrNoState if there are none.
func OpenReader(pinDir string) (*Reader, error) {
	current, err := store.OpenCurrent(pinDir, FormatVersion)
	if err != nil {
		return nil, err
	}
	return &Reader{
		maps: current.Maps, control: control{current.Programs[bpf.CProgSluiceControl]}, current: current,
		names: map[uint64]string{},
	}, nil
}

// Close releases a Reader from OpenReader.
func (r *Reader) Close() error { return r.current.Close() }

// RelayOpen reports whether new flows may go to the relay.
func (r *Reader) RelayOpen() bool { return r.RelayObstacle() == "" }

// RelayObstacle says why new flows may not go to the relay, or is empty.
func (r *Reader) RelayObstacle() model.LaneReason {
	var until, cookie uint64
	var behind uint32
	switch {
	case r.maps[bpf.CMapRelayHeartbeat].Lookup(uint32(0), &until) != nil || kernelTime() >= until,
		r.maps[bpf.CMapRelaySockets].Lookup(uint32(bpf.CRelaySocketSOCKET_LISTENER), &cookie) != nil:
		return model.ReasonRelayClosed
	case r.maps[bpf.CMapRelayBehind].Lookup(uint32(0), &behind) != nil || behind != 0:
		return model.ReasonRelayBehind
	}
	return ""
}

// Retire makes programs that have no daemon, and the nftables table, start no more flows.
// It is the one change that a Reader makes.
func (r *Reader) Retire() error {
	var settings bpf.CSettings
	if err := r.maps[bpf.CMapSettings].Lookup(uint32(0), &settings); err != nil {
		return err
	}
	settings.StandingBy = true
	return errors.Join(r.maps[bpf.CMapSettings].Put(uint32(0), &settings), nftables.Deactivate())
}

func nameOf(service *bpf.CService) string { return string(bytes.TrimRight(service.Name[:], "\x00")) }

// serviceName is empty if the port was gone before this Reader first looked for it.
func (r *Reader) serviceName(id uint64) string {
	name, known := r.names[id]
	if !known {
		var service bpf.CService
		if r.maps[bpf.CMapServices].Lookup(id, &service) == nil {
			name = nameOf(&service)
			r.names[id] = name
		}
	}
	return name
}

var (
	carriers   = [bpf.CCarrierCARRIERS]Carrier{InGo, HandedOff, Direct, Remapped}
	flowStates = [...]string{"opening", "established", "closing", "closed"}
)

// Flows returns the flows of the wanted Service ports that have not expired, oldest first. Each takes a system call.
func (r *Reader) Flows(wanted func(service string) bool) ([]Flow, error) {
	var ids []contract.FlowID
	err := eachFlow(r.maps, func(flow *bpf.CFlow) {
		if wanted(r.serviceName(flow.Target.PortId)) {
			ids = append(ids, idOf(flow))
		}
	})
	if err != nil {
		return nil, err
	}
	flows, err := r.Format1Flows()
	if err != nil {
		return nil, err
	}
	flows = slices.DeleteFunc(flows, func(f Flow) bool { return !wanted(f.Service) })
	flows = append(make([]Flow, 0, len(flows)+len(ids)), flows...)
	for _, id := range ids {
		var message bpf.CMessage
		switch err := r.control.on(id, bpf.COperationOP_DESCRIBE, &message); {
		case err == nil:
			flows = append(flows, r.describe(&message))
		case !errors.Is(err, contract.ErrNoFlow):
			return nil, err
		}
	}
	slices.SortFunc(flows, func(a, b Flow) int { return cmp.Compare(b.Age, a.Age) })
	return flows, nil
}

func (r *Reader) describe(message *bpf.CMessage) Flow {
	flow, now := &message.Flow, kernelTime()
	// Only conntrack knows what the endpoint sees.
	flow.Legs[translatedLeg] = message.Call.Tuple
	f := identify(flow, r.serviceName(flow.Target.PortId))
	f.Carrier, f.State = carriers[flow.Carrier], flowStates[message.Call.State]
	finished := has(&flow.Sides[clientSide].Peer, bpf.CStreamFlagSTREAM_FIN) &&
		has(&flow.Sides[endpointSide].Peer, bpf.CStreamFlagSTREAM_FIN)
	f.Open = !finished && bpf.CFlowState(message.Call.State) != bpf.CFlowStateSTATE_CLOSED
	f.Age, f.Idle = elapsed(flow.Created, now),
		elapsed(max(flow.Sides[clientSide].Seen, flow.Sides[endpointSide].Seen), now)
	f.BytesOut, f.BytesIn = flow.Sides[clientSide].Bytes, flow.Sides[endpointSide].Bytes
	return f
}

// identify fills in who talks to what. It is safe with a record from any release.
func identify(flow *bpf.CFlow, service string) Flow {
	f := Flow{
		Protocol: model.Protocol(flow.Legs[originalLeg].Protocol), Service: service,
		Port: model.PortID(flow.Target.PortId),
	}
	f.Client, f.Frontend = legEnds(flow, originalLeg)
	f.Source, f.Endpoint = legEnds(flow, translatedLeg)
	if !f.Endpoint.IsValid() && flow.Target.Number != 0 {
		f.Endpoint = fromEndpoint(flow.Target.Endpoint)
	}
	return f
}
