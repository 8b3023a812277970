package datapath

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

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
}

// OpenReader opens the node's current maps. It returns store.ErrNoState if there are none.
func OpenReader(pinDir string) (*Reader, error) {
	current, err := store.OpenCurrent(pinDir, FormatVersion)
	if err != nil {
		return nil, err
	}
	return &Reader{maps: current.Maps, control: control{current.Programs[bpf.CProgSluiceControl]}, current: current}, nil
}

// Close releases a Reader from OpenReader.
func (r *Reader) Close() error { return r.current.Close() }

// RelayOpen reports whether new flows may go to the relay.
func (r *Reader) RelayOpen() bool {
	var until, cookie uint64
	var behind uint32
	return r.maps[bpf.CMapRelayHeartbeat].Lookup(uint32(0), &until) == nil && kernelTime() < until &&
		r.maps[bpf.CMapRelayBehind].Lookup(uint32(0), &behind) == nil && behind == 0 &&
		r.maps[bpf.CMapRelaySockets].Lookup(uint32(bpf.CRelaySocketSOCKET_LISTENER), &cookie) == nil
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

// serviceName is empty once the port is gone.
func (r *Reader) serviceName(id uint64) string {
	var service bpf.CService
	_ = r.maps[bpf.CMapServices].Lookup(id, &service)
	return nameOf(&service)
}

var (
	carriers   = [bpf.CCarrierCARRIERS]Carrier{InGo, HandedOff, Direct, Remapped}
	flowStates = [...]string{"opening", "established", "closing", "closed"}
)

// Flows returns the flows that have not expired, oldest first.
func (r *Reader) Flows() ([]Flow, error) {
	var ids []contract.FlowID
	if err := eachFlow(r.maps, func(flow *bpf.CFlow) { ids = append(ids, idOf(flow)) }); err != nil {
		return nil, err
	}
	flows, err := r.format1Flows()
	if err != nil {
		return nil, err
	}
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
	finished := has(&flow.Sides[clientSide].Peer, bpf.CStreamFlagSTREAM_FIN) && has(&flow.Sides[endpointSide].Peer, bpf.CStreamFlagSTREAM_FIN)
	f.Open = !finished && bpf.CFlowState(message.Call.State) != bpf.CFlowStateSTATE_CLOSED
	f.Age, f.Idle = elapsed(flow.Created, now), elapsed(max(flow.Sides[clientSide].Seen, flow.Sides[endpointSide].Seen), now)
	f.BytesOut, f.BytesIn = flow.Sides[clientSide].Bytes, flow.Sides[endpointSide].Bytes
	return f
}

// identify fills in who talks to what. It is safe with a record from any release.
func identify(flow *bpf.CFlow, service string) Flow {
	f := Flow{Protocol: model.Protocol(flow.Legs[originalLeg].Protocol), Service: service, Port: model.PortID(flow.Target.PortId)}
	f.Client, f.Frontend = legEnds(flow, originalLeg)
	f.Source, f.Endpoint = legEnds(flow, translatedLeg)
	if !f.Endpoint.IsValid() && flow.Target.Number != 0 {
		f.Endpoint = fromEndpoint(flow.Target.Endpoint)
	}
	return f
}

// Failures returns the latest refusals and drops, oldest first.
func (r *Reader) Failures() ([]Failure, error) {
	var failures []Failure
	now := kernelTime()
	err := each(r.maps, bpf.CMapFailures, func(_ uint32, entry bpf.CFailure) {
		if entry.Time == 0 {
			return
		}
		f := Failure{
			Age: elapsed(entry.Time, now), Protocol: model.Protocol(entry.Tuple.Protocol),
			Service: r.serviceName(entry.PortId), Reason: reasons[bpf.CReason(entry.Reason)].name,
		}
		f.Client, f.Frontend = tupleEnds(&entry.Tuple)
		failures = append(failures, f)
	})
	slices.SortStableFunc(failures, func(a, b Failure) int { return cmp.Compare(b.Age, a.Age) })
	return failures, err
}

// Ports returns every Service port, sorted by name.
func (r *Reader) Ports() ([]Port, error) {
	byID := map[uint64]*Port{}
	err := errors.Join(
		each(r.maps, bpf.CMapServices, func(id uint64, service bpf.CService) { byID[id] = r.describePort(id, &service) }),
		each(r.maps, bpf.CMapFrontends, func(key bpf.CFrontendKey, frontend bpf.CFrontend) {
			if port := byID[frontend.PortId]; port != nil {
				addr := netip.AddrPortFrom(fromAddress(key.Address), key.Port)
				port.Frontends = append(port.Frontends, model.Frontend{Kind: model.FrontendKind(frontend.Kind), Addr: addr})
			}
		}),
		each(r.maps, bpf.CMapMembers, func(key bpf.CMemberKey, member bpf.CMember) {
			if port := byID[key.PortId]; port != nil {
				port.addMember(fromEndpoint(key.Endpoint), &member)
			}
		}),
	)
	ports := make([]Port, 0, len(byID))
	for _, port := range byID {
		slices.SortFunc(port.Spare, netip.AddrPort.Compare)
		slices.SortFunc(port.Frontends, func(a, b model.Frontend) int { return cmp.Or(cmp.Compare(a.Kind, b.Kind), a.Addr.Compare(b.Addr)) })
		ports = append(ports, *port)
	}
	slices.SortFunc(ports, func(a, b Port) int {
		return cmp.Or(cmp.Compare(a.Key.String(), b.Key.String()), cmp.Compare(a.Key.Protocol, b.Key.Protocol), cmp.Compare(a.Key.Family, b.Key.Family))
	})
	return ports, err
}

func (r *Reader) describePort(id uint64, service *bpf.CService) *Port {
	port := &Port{
		ID: model.PortID(id), Key: model.PortKey{Protocol: model.Protocol(service.Protocol), Family: model.Family(service.Family)},
		Cluster: r.choices(id, service, model.ClusterSet), Local: r.choices(id, service, model.LocalSet),
		InternalLocal: service.InternalLocal, ExternalLocal: service.ExternalLocal,
		Affinity: time.Duration(service.AffinitySeconds) * time.Second, Lane: model.Lane(count(service.Direct)),
		Members: map[netip.AddrPort]Member{}, Balancing: r.balancing(id, service),
	}
	if int(service.LaneReason) < len(laneReasons) {
		port.LaneReason = laneReasons[service.LaneReason]
	}
	// A time that has passed is far ahead, once the subtraction has wrapped.
	const longestBusy = 2000
	if service.Adaptive && !service.Direct && service.BusyUntil-kernelMilliseconds()-1 < longestBusy {
		port.Lane, port.LaneReason = model.Direct, model.ReasonBusy
	}
	var name string
	name, port.Key.Name, _ = strings.Cut(nameOf(service), ":")
	port.Key.Service.Namespace, port.Key.Service.Name, _ = strings.Cut(name, "/")
	return port
}

func (p *Port) addMember(addr netip.AddrPort, member *bpf.CMember) {
	now := kernelTime()
	p.Members[addr] = Member{
		Weight: member.Weight, Avoided: now < member.ShunnedUntil,
		Warming: max(p.Balancing.SlowStart-elapsed(member.Since, now), 0),
	}
	if member.Spare {
		p.Spare = append(p.Spare, addr)
	}
}

func (r *Reader) balancing(id uint64, service *bpf.CService) Balancing {
	var entry bpf.CBalancing
	if !service.HasBalancing || r.maps[bpf.CMapBalancings].Lookup(id, &entry) != nil {
		return Balancing{}
	}
	return Balancing{
		Algorithm: model.Algorithm(entry.Algorithm), SlowStart: time.Duration(entry.SlowStart),
		Holds: entry.Holds, Proxy: model.ProxyVersion(entry.ProxyVersion),
	}
}

func (r *Reader) choices(id uint64, service *bpf.CService, set model.Set) []netip.AddrPort {
	var endpoints []netip.AddrPort
	for index := range service.SetSize[set] {
		var endpoint bpf.CEndpoint
		if r.maps[bpf.CMapChoices].Lookup(new(choiceKey(model.PortID(id), set, index)), &endpoint) == nil {
			endpoints = append(endpoints, fromEndpoint(endpoint))
		}
	}
	slices.SortFunc(endpoints, netip.AddrPort.Compare)
	return endpoints
}

var verdicts = map[bpf.CVerdict]string{
	bpf.CVerdictVERDICT_PASS: "pass", bpf.CVerdictVERDICT_REJECT: "reject", bpf.CVerdictVERDICT_DROP: "drop",
	bpf.CVerdictVERDICT_RELAY: "relay", bpf.CVerdictVERDICT_DIRECT: "direct",
}

// Explain asks eBPF what it would do with a first packet that comes in on the
// link with the given index, or with the node's own if that is zero.
func (r *Reader) Explain(protocol model.Protocol, from netip.Addr, link int, to netip.AddrPort) (Explanation, error) {
	message := bpf.CMessage{Call: bpf.CCall{Ifindex: uint32(link), Tuple: toTuple(protocol, netip.AddrPortFrom(from, 0), to)}}
	if err := r.control.call(bpf.COperationOP_EXPLAIN, &message); err != nil {
		return Explanation{}, err
	}
	decision := message.Call.Decision
	e := Explanation{Verdict: verdicts[bpf.CVerdict(decision.Verdict)], Reason: reasons[bpf.CReason(decision.Reason)].name}
	var service bpf.CService
	if r.maps[bpf.CMapServices].Lookup(decision.Target.PortId, &service) == nil {
		e.Service, e.Kind, e.Set, e.Masquerade = nameOf(&service), model.FrontendKind(decision.Kind), model.Set(decision.Target.Set), decision.Masquerade
		e.Endpoints = r.choices(decision.Target.PortId, &service, e.Set)
		e.Balancing, e.Affinity = r.balancing(decision.Target.PortId, &service), service.AffinitySeconds > 0
	}
	if decision.Target.Number != 0 {
		e.Choice = fromEndpoint(decision.Target.Endpoint)
	}
	return e, nil
}

// Stats returns the kernel's counters. It walks the maps to tell how full they are.
func (r *Reader) Stats() (Stats, error) {
	stats, err := readCounters(r.maps[bpf.CMapCounters])
	tally := func(name string, walk func(map[string]*ebpf.Map, string) (int, error)) {
		entries, walkErr := walk(r.maps, name)
		stats.Maps, err = append(stats.Maps, MapFill{name, entries, capacityOf(name, r.maps[name])}), errors.Join(err, walkErr)
	}
	tally(bpf.CMapFlowRecords, func(maps map[string]*ebpf.Map, _ string) (flows int, err error) {
		err = eachFlow(maps, func(*bpf.CFlow) { flows++ })
		return flows, err
	})
	stats.Maps[0].Name = FlowTable
	tally(bpf.CMapFrontends, size[bpf.CFrontendKey, bpf.CFrontend])
	tally(bpf.CMapMembers, size[bpf.CMemberKey, bpf.CMember])
	tally(bpf.CMapPins, size[bpf.CPinKey, bpf.CPin])
	tally(bpf.CMapServices, size[uint64, bpf.CService])
	return stats, err
}

func size[K, V comparable](maps map[string]*ebpf.Map, name string) (entries int, err error) {
	err = each(maps, name, func(K, V) { entries++ })
	return entries, err
}

func readCounters(m *ebpf.Map) (Stats, error) {
	stats := Stats{
		Flows: map[Carrier]uint64{}, Bytes: map[Carrier]uint64{},
		Refused: map[Reason]uint64{}, Dropped: map[Reason]uint64{}, Diverted: map[Reason]uint64{},
		LocalhostRefusals: map[Transport]uint64{},
	}
	byEffect := map[effect]map[Reason]uint64{refused: stats.Refused, dropped: stats.Dropped, diverted: stats.Diverted, passed: {}}
	var perCPU []bpf.CCounters
	if err := m.Lookup(uint32(0), &perCPU); err != nil {
		return stats, fmt.Errorf("read the kernel's counters: %w", err)
	}
	for i := range perCPU {
		counters := &perCPU[i]
		stats.Retries += counters.Retries
		stats.DNSHits += counters.DnsHits
		for _, family := range model.Families() {
			for number, protocol := range [...]model.Protocol{model.TCP, model.UDP, model.SCTP} {
				stats.LocalhostRefusals[Transport{family, protocol}] += counters.LocalhostRefusals[3*familyIndex(family)+number]
			}
		}
		for number, carrier := range carriers {
			stats.Flows[carrier] += counters.Flows[number]
			stats.Bytes[carrier] += counters.Bytes[number]
		}
		for number, info := range reasons {
			byEffect[info.effect][info.name] += counters.Reasons[number]
		}
	}
	return stats, nil
}
