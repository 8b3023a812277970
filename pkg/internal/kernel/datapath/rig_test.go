package datapath

import (
	"log/slog"
	"net"
	"net/netip"
	"path/filepath"
	"testing"

	"github.com/cilium/ebpf"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/internal/netlab"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostnet"
)

func TestMain(m *testing.M) { netlab.Main(m) }

const (
	testMark = 0x1000
	// The verdicts of tc.
	next, drop, redirect = -1, 2, 7
)

var nodeAddrs = map[model.Family]netip.Addr{model.IPv4: netip.MustParseAddr("192.0.2.11"), model.IPv6: netip.MustParseAddr("2001:db8::11")}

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

func openRig(t testing.TB, pinDir string) *rig {
	d, err := Open(Options{PinDir: pinDir, Mark: testMark, Log: slog.New(slog.DiscardHandler)})
	must(t, err)
	t.Cleanup(func() { _ = d.Close() })
	must(t, d.SetNode(&model.Node{NodePortRanges: []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("::/0")}}))
	r := &rig{d, t}
	r.setLinks()
	return r
}

// setLinks describes the loopback device, and the others.
func (r *rig) setLinks(others ...hostnet.Link) {
	must(r.t, r.SetHost(&hostnet.State{
		Links: append(others, hostnet.Link{
			Index: loopbackIndex, MAC: make(net.HardwareAddr, 6), Source4: nodeAddrs[model.IPv4], Source6: nodeAddrs[model.IPv6], PlainIngress: true,
		}),
		Addresses: []hostnet.Address{{Addr: nodeAddrs[model.IPv4]}, {Addr: nodeAddrs[model.IPv6]}},
	}))
}

// read sees the maps as they are now.
func (r *rig) read() *Reader { return &Reader{maps: r.maps, control: r.kernel.control} }

func newRig(t testing.TB) *rig { return openRig(t, newPinDir(t)) }

// serve adds a Service with one frontend and one endpoint.
func (r *rig) serve(protocol model.Protocol, lane model.Lane, frontend model.Frontend, endpoint netip.AddrPort) {
	name := model.ServiceName{Namespace: "test", Name: frontend.Addr.String() + protocol.String()}
	failures := r.Apply([]*model.Service{{Name: name, Ports: []model.Port{{
		Key: model.PortKey{Service: name, Protocol: protocol, Family: model.FamilyOf(endpoint.Addr())}, Lane: lane,
		Frontends: []model.Frontend{frontend}, Endpoints: []model.Endpoint{{Addr: endpoint, Ready: true, InCluster: true}},
	}}}})
	if len(failures) > 0 {
		r.t.Fatal(failures)
	}
}

// skb is the start of struct __sk_buff.
type skb struct {
	_              [2]uint32
	Mark           uint32
	_              [6]uint32
	IngressIfindex uint32
}

// A hook is a program, and where its packet comes from.
type hook struct {
	egress bool
	skb    skb
}

var (
	arriving  = hook{}
	forwarded = hook{egress: true, skb: skb{IngressIfindex: loopbackIndex}}
	fromNode  = hook{egress: true}
	fromRelay = hook{egress: true, skb: skb{Mark: testMark}}
)

func (r *rig) run(at hook, frame []byte) (verdict int32, out []byte, err error) {
	program := r.Programs().Ingress
	if at.egress {
		program = r.Programs().Egress
	}
	options := ebpf.RunOptions{Data: frame, DataOut: make([]byte, len(frame)+512), Context: at.skb}
	result, err := program.Run(&options)
	return int32(result), options.DataOut, err
}

// pass runs a frame that must not be dropped.
func (r *rig) pass(at hook, frame []byte) []byte {
	r.t.Helper()
	verdict, out, err := r.run(at, frame)
	if must(r.t, err); verdict == drop {
		r.t.Fatalf("dropped: % x", frame)
	}
	return out
}
