package datapath

import (
	"net/netip"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

var verdicts = map[bpf.CVerdict]string{
	bpf.CVerdictVERDICT_PASS: "pass", bpf.CVerdictVERDICT_REJECT: "reject", bpf.CVerdictVERDICT_DROP: "drop",
	bpf.CVerdictVERDICT_RELAY: "relay", bpf.CVerdictVERDICT_DIRECT: "direct",
}

// Explain asks eBPF what it would do with a first packet that comes in on the
// link with the given index, or with the node's own if that is zero.
func (r *Reader) Explain(protocol model.Protocol, from netip.Addr, link int, to netip.AddrPort) (Explanation, error) {
	message := bpf.CMessage{
		Call: bpf.CCall{Ifindex: uint32(link), Tuple: toTuple(protocol, netip.AddrPortFrom(from, 0), to)},
	}
	if err := r.control.call(bpf.COperationOP_EXPLAIN, &message); err != nil {
		return Explanation{}, err
	}
	decision := message.Call.Decision
	e := Explanation{Verdict: verdicts[bpf.CVerdict(decision.Verdict)], Reason: reasons[bpf.CReason(decision.Reason)].name}
	var service bpf.CService
	if r.maps[bpf.CMapServices].Lookup(decision.Target.PortId, &service) == nil {
		e.Service, e.Kind, e.Set, e.Masquerade = nameOf(&service), model.FrontendKind(decision.Kind),
			model.Set(decision.Target.Set), decision.Masquerade
		e.Endpoints = r.choices(decision.Target.PortId, &service, e.Set)
		e.Balancing, e.Affinity = r.balancing(decision.Target.PortId, &service), service.AffinitySeconds > 0
	}
	if decision.Target.Number != 0 {
		e.Choice = fromEndpoint(decision.Target.Endpoint)
	}
	failing, err := r.Failing()
	e.Health = failing[model.PortID(decision.Target.PortId)]
	return e, err
}
