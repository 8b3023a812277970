package datapath

import (
	"errors"
	"sync"

	"github.com/cilium/ebpf"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostnet"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/nftables"
)

// Writer keeps the maps and the nftables table equal to the model and to the node's network.
//
// The programs read the maps all the while, and the daemon may be killed between any two writes. So an entry is written
// before any entry that refers to it, and removed after.
type Writer struct {
	grow  grower
	table *nftables.Table
	// udpChanged has a value while conntrack may hold stale UDP entries.
	udpChanged chan struct{}

	mu         sync.Mutex
	maps       map[string]*ebpf.Map
	settings   mirror[uint32, bpf.CSettings]
	links      mirror[uint32, bpf.CLink]
	summaries  mirror[uint32, uint64]
	addresses  mirror[bpf.CAddress, uint32]
	ranges     mirror[bpf.CRangeKey, uint8]
	frontends  mirror[bpf.CFrontendKey, bpf.CFrontend]
	services   mirror[uint64, bpf.CService]
	choices    mirror[bpf.CChoiceKey, bpf.CEndpoint]
	members    mirror[bpf.CMemberKey, bpf.CMember]
	balancings mirror[uint64, bpf.CBalancing]
	pages      mirror[bpf.CChoiceKey, bpf.CPageOfEndpoints]

	node *model.Node
	host *hostnet.State
	// nodeRanges and nodeFlags are the entries of the maps ranges and addresses that come from the node, not from
	// Services.
	nodeRanges []bpf.CRangeKey
	nodeFlags  map[bpf.CAddress]bpf.CAddressFlag
	// applied holds each Service's versions that may have entries in the maps. It
	// has more than one only after a failure.
	applied map[model.ServiceName][]*model.Service
	claims  map[bpf.CFrontendKey][]claim
	uses    map[bpf.CAddress]addressUse
	pruned  bool

	numbers numbers
	touched touched
	goneUDP map[bpf.CFrontendKey]bool
	// udpTouched is true once Apply has changed a UDP port.
	udpTouched bool
}

func newWriter(maps map[string]*ebpf.Map, grow grower, table *nftables.Table) *Writer {
	return &Writer{
		maps: maps, grow: grow, table: table, udpChanged: make(chan struct{}, 1),
		touched: newTouched(), goneUDP: map[bpf.CFrontendKey]bool{},
	}
}

// Reload forgets the model and reads the maps, which another daemon has written.
// Their entries keep serving until the next Prune.
func (w *Writer) Reload() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.node, w.nodeRanges, w.pruned = new(model.Node), nil, false
	w.applied, w.claims, w.uses = map[model.ServiceName][]*model.Service{}, map[bpf.CFrontendKey][]claim{},
		map[bpf.CAddress]addressUse{}
	err := errors.Join(
		w.settings.open(w, bpf.CMapSettings), w.links.open(w, bpf.CMapLinks), w.summaries.open(w, bpf.CMapLinkSummaries),
		w.addresses.open(w, bpf.CMapAddresses), w.ranges.open(w, bpf.CMapRanges),
		w.frontends.open(w, bpf.CMapFrontends), w.services.open(w, bpf.CMapServices),
		w.choices.open(w, bpf.CMapChoices), w.members.open(w, bpf.CMapMembers),
		w.balancings.open(w, bpf.CMapBalancings), w.pages.open(w, bpf.CMapPages),
	)
	if err != nil {
		return err
	}
	return w.reloadTable()
}

// StandBy leaves new flows to another proxy, or ends that. Flows under way carry on.
func (w *Writer) StandBy(standBy bool) error {
	// Activate the nftables table before eBPF starts to tag packets, or their flows would get no DNAT.
	if !standBy {
		if err := w.table.SetActive(true); err != nil {
			return err
		}
	}
	var was bool
	err := w.editSettings(func(s *bpf.CSettings) { was, s.StandingBy = s.StandingBy, standBy })
	if standBy {
		return errors.Join(err, w.table.SetActive(false))
	}
	if was {
		w.reviewUDP()
	}
	return err
}

// SetFirewall says whether the node's firewall may match on the owner of a socket, and whether it may have a rule that
// must see each forwarded packet.
func (w *Writer) SetFirewall(socketRules, meterRules bool) error {
	return w.editSettings(func(s *bpf.CSettings) { s.SocketRules, s.MeterRules = socketRules, meterRules })
}

func (w *Writer) editSettings(edit func(*bpf.CSettings)) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	settings := w.settings.entries[0]
	edit(&settings)
	return w.settings.set(0, settings)
}

// Apply implements model.Plane.
func (w *Writer) Apply(services []*model.Service) []model.Failure {
	w.mu.Lock()
	defer w.mu.Unlock()
	defer w.numbers.retireReserved()
	w.followMaps()
	for _, service := range services {
		w.announce(service)
	}
	if err := w.table.Commit(); err != nil {
		return failAll(services, err)
	}
	var failures []model.Failure
	for _, service := range services {
		if err := w.applyService(service); err != nil {
			failures = append(failures, model.Failure{Service: service.Name, Err: err})
		}
	}
	if err := errors.Join(w.raiseEpoch(), w.commitTable()); err != nil {
		return failAll(services, err)
	}
	if w.udpTouched {
		w.udpTouched = false
		w.reviewUDP()
	}
	return failures
}

func failAll(services []*model.Service, err error) []model.Failure {
	failures := make([]model.Failure, len(services))
	for i, service := range services {
		failures[i] = model.Failure{Service: service.Name, Err: err}
	}
	return failures
}

// Prune implements model.Plane.
func (w *Writer) Prune() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.pruned = true
	for key := range w.frontends.inherited {
		w.noteFrontendGone(key)
	}
	for id := range w.services.inherited {
		w.touched.ports[id] = true
	}
	if err := errors.Join(
		w.frontends.prune(), w.refreshAddresses(), w.services.prune(), w.balancings.prune(), w.pages.prune(),
		w.choices.prune(),
	); err != nil {
		return err
	}
	for key := range w.members.inherited {
		if err := w.removeMember(key); err != nil {
			return err
		}
	}
	// A source range that is about to go may be the one that admitted the node.
	w.touchLoadBalancers()
	defer w.reviewUDP()
	return errors.Join(w.ranges.prune(), w.raiseEpoch(), w.commitTable())
}

// divertInherited puts the Services that only an earlier daemon knew on the direct lane, because this daemon's relay
// does not know them. They are not pruned while a manifest that may define them cannot be read.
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

// raiseEpoch makes eBPF check, at each UDP flow's next datagram, that its frontend and endpoint still exist.
// The same write stores the latest endpoint number.
func (w *Writer) raiseEpoch() error {
	settings := w.settings.entries[0]
	settings.Epoch++
	settings.LastNumber = w.numbers.last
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
