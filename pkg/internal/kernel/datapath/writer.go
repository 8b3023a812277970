package datapath

import (
	"errors"
	"net/netip"
	"sync"

	"github.com/cilium/ebpf"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostnet"
)

// Writer keeps the maps equal to the model and to the node's network.
//
// The programs read the maps all the while, and the daemon may be killed between
// any two writes. So whatever leads to an entry is written after it, and removed
// before it.
type Writer struct {
	grow grower

	mu        sync.Mutex
	maps      map[string]*ebpf.Map
	settings  mirror[uint32, bpf.CSettings]
	links     mirror[uint32, bpf.CLink]
	summaries mirror[uint32, uint64]
	addresses mirror[bpf.CAddress, uint32]
	ranges    mirror[bpf.CRangeKey, uint8]
	frontends mirror[bpf.CFrontendKey, bpf.CFrontend]
	services  mirror[uint64, bpf.CService]
	choices   mirror[bpf.CChoiceKey, bpf.CEndpoint]
	members   mirror[bpf.CMemberKey, bpf.CMember]

	node *model.Node
	host *hostnet.State
	// nodeRanges and nodeFlags are what the node and its network ask of two maps.
	nodeRanges []bpf.CRangeKey
	nodeFlags  map[bpf.CAddress]bpf.CAddressFlag
	// applied holds each Service's versions that may have entries in the maps. It
	// has more than one only after a failure.
	applied map[model.ServiceName][]*model.Service
	claims  map[bpf.CFrontendKey][]claim
	uses    map[bpf.CAddress]addressUse
	pruned  bool
}

// Reload forgets the model and reads the maps, which another daemon has written.
// Their entries keep serving until the next Prune.
func (w *Writer) Reload() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.node, w.nodeRanges, w.pruned = new(model.Node), nil, false
	w.applied, w.claims, w.uses = map[model.ServiceName][]*model.Service{}, map[bpf.CFrontendKey][]claim{}, map[bpf.CAddress]addressUse{}
	return errors.Join(
		w.settings.open(w, bpf.CMapSettings), w.links.open(w, bpf.CMapLinks), w.summaries.open(w, bpf.CMapLinkSummaries),
		w.addresses.open(w, bpf.CMapAddresses), w.ranges.open(w, bpf.CMapRanges),
		w.frontends.open(w, bpf.CMapFrontends), w.services.open(w, bpf.CMapServices),
		w.choices.open(w, bpf.CMapChoices), w.members.open(w, bpf.CMapMembers),
	)
}

// StandBy leaves new flows to another proxy, or ends that. Flows under way carry on.
func (w *Writer) StandBy(standBy bool) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	settings := w.settings.entries[0]
	settings.StandingBy = standBy
	return w.settings.set(0, settings)
}

// Apply implements model.Plane.
func (w *Writer) Apply(services []*model.Service) []model.Failure {
	w.mu.Lock()
	defer w.mu.Unlock()
	var failures []model.Failure
	for _, service := range services {
		if err := w.applyService(service); err != nil {
			failures = append(failures, model.Failure{Service: service.Name, Err: err})
		}
	}
	if err := w.raiseEpoch(); err != nil && len(services) > 0 {
		failures = append(failures, model.Failure{Service: services[0].Name, Err: err})
	}
	return failures
}

// Prune implements model.Plane.
func (w *Writer) Prune() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.pruned = true
	if err := errors.Join(w.frontends.prune(), w.refreshAddresses()); err != nil {
		return err
	}
	return errors.Join(w.services.prune(), w.choices.prune(), w.members.prune(), w.ranges.prune(), w.raiseEpoch())
}

// divertInherited keeps from the relay the Services that only an earlier daemon
// knew. They stay while a manifest that may hold them cannot be read.
func (w *Writer) divertInherited() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	for id := range w.services.inherited {
		service := w.services.entries[id]
		service.Direct = true
		if err := w.services.write(id, service); err != nil {
			return err
		}
	}
	return nil
}

func (w *Writer) raiseEpoch() error {
	settings := w.settings.entries[0]
	settings.Epoch++
	return w.settings.set(0, settings)
}

func (w *Writer) fill() []MapFill {
	w.mu.Lock()
	defer w.mu.Unlock()
	return []MapFill{
		w.addresses.fill(), w.choices.fill(), w.frontends.fill(), w.links.fill(),
		w.members.fill(), w.ranges.fill(), w.services.fill(),
	}
}

// serviceName is empty for a port that the maps do not have.
func (w *Writer) serviceName(id uint64) string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return nameOf(new(w.services.entries[id]))
}

func (w *Writer) isUDPFrontend(addr netip.AddrPort) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	key := frontendKey(model.UDP, addr)
	if _, found := w.frontends.entries[key]; found {
		return true
	}
	nodePorts := w.nodeFlags[key.Address]&bpf.CAddressFlagADDRESS_NODE_PORTS != 0
	key.Address = toAddress(model.FamilyOf(addr.Addr()).Unspecified())
	_, found := w.frontends.entries[key]
	return nodePorts && found
}
