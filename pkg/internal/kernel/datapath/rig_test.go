package datapath

import (
	"bytes"
	"log/slog"
	"math/rand/v2"
	"net"
	"net/netip"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/internal/netlab"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostnet"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/nftables"
)

// The process's private namespace is the node of every test, so no two may run at once.
func TestMain(m *testing.M) { netlab.Main(m) }

const loopbackIndex = 1

var nodeAddrs = map[model.Family]netip.Addr{
	model.IPv4: netip.MustParseAddr("192.0.2.11"), model.IPv6: netip.MustParseAddr("2001:db8::11"),
}

// rig runs the programs on packets, with nothing attached. The kernel shows them
// the loopback device, which the rig describes as an ordinary link.
type rig struct {
	*Datapath
	t testing.TB
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newPinDir(t testing.TB) string {
	dir := filepath.Join(t.TempDir(), "bpf")
	unmount, err := netlab.MountBPF(dir)
	must(t, err)
	t.Cleanup(unmount)
	return filepath.Join(dir, "pins")
}

func newRig(t testing.TB) *rig { return openRig(t, Options{PinDir: newPinDir(t)}) }

func openRig(t testing.TB, options Options) *rig {
	options.Log, options.Handoff = slog.New(slog.DiscardHandler), true
	d, err := Open(options)
	must(t, err)
	t.Cleanup(func() { _ = d.Close() })
	must(t, d.SetNode(new(model.Node)))
	r := &rig{d, t}
	r.setLinks(0)
	return r
}

// setLinks describes the loopback device, and the others.
func (r *rig) setLinks(relayIndex int, others ...hostnet.Link) {
	must(r.t, r.SetHost(&hostnet.State{
		Links:      append(others, hostnet.Link{Index: loopbackIndex, MAC: make(net.HardwareAddr, 6)}),
		Addresses:  []hostnet.Address{{Addr: nodeAddrs[model.IPv4]}, {Addr: nodeAddrs[model.IPv6]}},
		RelayIndex: relayIndex, EstablishedTimeout: 24 * time.Hour,
	}))
}

// openRelay lets the relay lane be taken, by sockets that nothing reads.
func (r *rig) openRelay() {
	socket := func(kind int) int {
		fd, err := unix.Socket(unix.AF_INET, kind, 0)
		must(r.t, err)
		r.t.Cleanup(func() { _ = unix.Close(fd) })
		must(r.t, unix.Bind(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
		return fd
	}
	receivers := func() contract.Receivers {
		return contract.Receivers{Clients: socket(unix.SOCK_DGRAM), Endpoints: socket(unix.SOCK_DGRAM)}
	}
	for _, family := range model.Families() {
		sockets := contract.Sockets{Listener: socket(unix.SOCK_STREAM), Node: receivers(), Relay: receivers()}
		must(r.t, unix.Listen(sockets.Listener, 1))
		must(r.t, r.kernel.Steer(family, sockets))
	}
	r.kernel.Beat(time.Hour)
}

// read sees the maps as they are now.
func (r *rig) read() *Reader { return &Reader{maps: r.maps, control: r.kernel.control} }

type generator struct{ *rand.Rand }

func newGenerator() generator { return generator{rand.New(rand.NewPCG(1, 2))} }

func (g generator) bytes(size int) []byte {
	b := make([]byte, size)
	for i := range b {
		b[i] = byte(g.Uint32())
	}
	return b
}

func (g generator) protocol() model.Protocol {
	return []model.Protocol{model.TCP, model.UDP, model.SCTP}[g.IntN(3)]
}

// The first bytes of each party's addresses, in both families.
const clientNet, endpointNet, frontendNet = 32, 33, 34

func (g generator) addrPort(family model.Family, network byte) netip.AddrPort {
	size := family.Unspecified().BitLen() / 8
	addr, _ := netip.AddrFromSlice(append([]byte{network}, g.bytes(size-1)...))
	// The ports below 1024 are left out, since conntrack's NAT treats them apart.
	return netip.AddrPortFrom(addr, uint16(1024+g.IntN(65536-1024)))
}

// route is one client's way to a Service port.
type route struct {
	first            packet
	port             model.PortID
	client, frontend netip.AddrPort
	endpoint         netip.AddrPort
	masquerades      bool
}

// route adds a Service with one frontend and one endpoint.
func (g generator) route(r *rig, protocol model.Protocol, lane model.Lane) route {
	family := model.Families()[g.IntN(2)]
	way := route{
		client: g.addrPort(family, clientNet), frontend: g.addrPort(family, frontendNet),
		endpoint: g.addrPort(family, endpointNet), masquerades: g.IntN(2) == 0,
	}
	way.first = packet{
		protocol: protocol, from: way.client, to: way.frontend, seq: g.Uint32(), window: 1000,
		flags: map[model.Protocol]byte{model.TCP: syn, model.SCTP: sctpInit}[protocol],
	}
	way.port = r.serve(way, lane, way.endpoint)
	return way
}

// serve gives the route's Service these endpoints.
func (r *rig) serve(way route, lane model.Lane, endpoints ...netip.AddrPort) model.PortID {
	name := model.ServiceName{Namespace: "test", Name: way.frontend.String()}
	port := model.Port{
		Key:  model.PortKey{Service: name, Protocol: way.first.protocol, Family: model.FamilyOf(way.client.Addr())},
		Lane: lane, Frontends: []model.Frontend{{Kind: model.ClusterIP, Addr: way.frontend}},
	}
	if way.masquerades {
		port.Frontends[0].Kind = model.ExternalIP
	}
	for _, endpoint := range slices.SortedFunc(slices.Values(endpoints), netip.AddrPort.Compare) {
		port.Endpoints = append(port.Endpoints, model.Endpoint{Addr: endpoint, Ready: true, InCluster: true})
	}
	if failures := r.Apply([]*model.Service{{Name: name, Ports: []model.Port{port}}}); len(failures) > 0 {
		r.t.Fatal(failures)
	}
	return port.Key.ID()
}

func (way route) from(client netip.AddrPort) route {
	way.client, way.first.from = client, client
	return way
}

func (way route) fromAnother(g generator) route {
	return way.from(g.addrPort(model.FamilyOf(way.client.Addr()), clientNet))
}

// A hook is a program, and where its packet comes from.
type hook struct {
	program string
	skb     skb
}

// skb is struct __sk_buff.
type skb struct {
	_                        [8]uint32
	Priority, IngressIfindex uint32
	_                        [38]uint32
}

var (
	arriving  = hook{program: bpf.CProgSluiceIngress}
	forwarded = hook{program: bpf.CProgSluiceEgress, skb: skb{IngressIfindex: loopbackIndex}}
	fromNode  = hook{program: bpf.CProgSluiceEgress}
	fromRelay = hook{program: bpf.CProgSluiceReturn}
)

// The verdicts of tc.
const next, drop, redirect = -1, 2, 7

type result struct {
	verdict  int32
	priority uint32
	frame    []byte
}

// isUntouched reports whether the frame goes on as it came.
func (r result) isUntouched(frame []byte) bool {
	return r.verdict == next && r.priority == 0 && bytes.Equal(r.frame, frame)
}

// try fails for a frame that is too short for the kernel to test.
func (r *rig) try(at hook, frame []byte) (result, error) {
	var after skb
	options := ebpf.RunOptions{Data: frame, DataOut: make([]byte, len(frame)+512), Context: at.skb, ContextOut: &after}
	verdict, err := r.collection.Programs[at.program].Run(&options)
	return result{int32(verdict), after.Priority, options.DataOut}, err
}

func (r *rig) expectVerdict(step string, at hook, frame []byte, want int32) result {
	r.t.Helper()
	got, err := r.try(at, frame)
	must(r.t, err)
	if got.verdict != want {
		r.t.Fatalf("%s: verdict %d, want %d, for % x", step, got.verdict, want, frame)
	}
	return got
}

// expectHeld runs a segment that must be redirected to nowhere. One for the relay would get that link's MAC.
func (r *rig) expectHeld(step string, at hook, frame []byte) {
	r.t.Helper()
	if got := r.expectVerdict(step, at, frame, redirect); !bytes.Equal(got.frame, frame) {
		r.t.Fatalf("%s: % x became % x", step, frame, got.frame)
	}
}

// open runs a direct flow's first packet, which must get its endpoint's tag and no other change.
func (r *rig) open(way route) {
	r.t.Helper()
	frame := way.first.frame()
	member := r.members.entries[memberKey(way.port, model.Endpoint{Addr: way.endpoint})]
	got := r.expectVerdict("a first packet", arriving, frame, next)
	if want := nftables.EndpointTag | member.Number; got.priority != want || !bytes.Equal(got.frame, frame) {
		r.t.Fatalf("priority %#x, want %#x\n in % x\nout % x", got.priority, want, frame, got.frame)
	}
}

func (r *rig) find(way route) contract.Flow {
	r.t.Helper()
	flow, err := r.kernel.Find(way.first.protocol, way.client, way.frontend)
	must(r.t, err)
	return flow
}

// edit changes a flow's record. The tests move its times, and so never wait for one.
func (r *rig) edit(id contract.FlowID, change func(*bpf.CFlow)) {
	var entry bpf.CFlowEntry
	records, slot := r.maps[bpf.CMapFlowRecords], uint32(id)
	if slot >= firstHome {
		records, slot = r.maps[bpf.CMapFlowHomes], slot-firstHome
	}
	must(r.t, records.Lookup(slot, &entry))
	change(&entry.Flow)
	must(r.t, records.Put(slot, &entry))
}

func (r *rig) countFlows() (flows int) {
	must(r.t, eachFlow(r.maps, func(*bpf.CFlow) { flows++ }))
	return flows
}

func (r *rig) makeIdle(id contract.FlowID, idle time.Duration) {
	r.edit(id, func(flow *bpf.CFlow) {
		then := kernelTime() - uint64(idle)
		flow.Sides[clientSide].Seen, flow.Sides[endpointSide].Seen = then, then
	})
}

func (r *rig) isAlive(id contract.FlowID) bool {
	return r.kernel.on(id, bpf.COperationOP_DESCRIBE, new(bpf.CMessage)) == nil
}

func (r *rig) stats() Stats {
	stats, err := r.Stats()
	must(r.t, err)
	return stats
}
