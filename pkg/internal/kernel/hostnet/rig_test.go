package hostnet

import (
	"context"
	"log/slog"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"

	"github.com/sluice-proxy/sluice/internal/netlab"
)

// The tests in inventory_test.go touch no network, and `make test-unit` runs them
// without root. The others still make their own namespaces.
func TestMain(m *testing.M) {
	if os.Getenv("SLUICE_NO_NAMESPACES") != "" {
		os.Exit(m.Run())
	}
	netlab.Main(m)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// place is a network namespace that lasts for one test.
type place struct {
	*netlab.Namespace
	t *testing.T
}

func newPlace(t *testing.T, name string) place {
	t.Helper()
	ns, err := netlab.New(name)
	must(t, err)
	t.Cleanup(ns.Close)
	return place{ns, t}
}

// ip runs each command of the program ip, and returns what they print.
func (p place) ip(commands ...string) string {
	p.t.Helper()
	var output strings.Builder
	for _, command := range commands {
		cmd := exec.Command("ip", strings.Fields(command)...)
		cmd.Stdout, cmd.Stderr = &output, &output
		if err := p.Run(cmd); err != nil {
			p.t.Fatalf("ip %s: %v\n%s", command, err, &output)
		}
	}
	return output.String()
}

// routing describes every address, routing rule and route, but for the multicast route that IPv6 gives each link.
func (p place) routing() string {
	p.t.Helper()
	var lines []string
	for line := range strings.Lines(p.ip("-oneline address", "-4 rule", "-6 rule", "route show table all")) {
		if !strings.Contains(line, "ff00::/8") {
			lines = append(lines, line)
		}
	}
	return strings.Join(lines, "")
}

// rig is a node with one uplink, eth0, and no default route.
type rig struct {
	t                   *testing.T
	node, router, relay place
	pinDir              string
	programs            Programs
	newAttacher         func(*kernel, pins) attacher
}

func newRig(t *testing.T) *rig {
	t.Helper()
	r := &rig{
		t: t, node: newPlace(t, "node"), router: newPlace(t, "router"), relay: newPlace(t, "relay"),
		pinDir: t.TempDir(),
	}
	r.newAttacher = bestAttacher
	unmount, err := netlab.MountBPF(r.pinDir)
	must(t, err)
	t.Cleanup(unmount)
	r.node.ip(
		"link add eth0 type veth peer name eth0 netns "+r.router.Path(),
		"link set eth0 addrgenmode none",
		"address add 192.0.2.2/24 dev eth0",
		"address add 2001:db8::2/64 dev eth0 nodad",
	)
	r.router.ip("link set eth0 up")
	r.node.ip("link set eth0 up")
	eventually(t, "the kernel to finish with eth0", func() bool {
		routing := r.node.routing()
		pending := strings.Contains(routing, "tentative") || strings.Contains(routing, "linkdown")
		return !pending && strings.Contains(routing, "local 2001:db8::2")
	})

	const next, pass = -1, 1 // TCX_NEXT, SK_PASS
	tc, lookup := r.program(ebpf.SchedCLS, ebpf.AttachNone, next), r.program(ebpf.SkLookup, ebpf.AttachSkLookup, pass)
	r.programs = Programs{Ingress: tc, Egress: tc, Return: tc, Lookup: lookup, RelayLookup: lookup}
	return r
}

func (r *rig) program(kind ebpf.ProgramType, attach ebpf.AttachType, verdict int32) *ebpf.Program {
	r.t.Helper()
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Type: kind, AttachType: attach, Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, verdict), asm.Return()},
	})
	must(r.t, err)
	r.t.Cleanup(func() { _ = program.Close() })
	return program
}

// do calls f on the node, which to a Host is the namespace of the calling thread.
func (r *rig) do(f func() error) {
	r.t.Helper()
	must(r.t, r.node.Do(f))
}

func (r *rig) tryAttach(relay place) (*Host, error) {
	h := New(Options{PinDir: r.pinDir, Log: slog.New(slog.DiscardHandler)})
	h.newAttacher = r.newAttacher
	r.t.Cleanup(h.Close)
	return h, r.node.Do(func() error { return h.Attach(r.programs, relay.FD(), func(*State) error { return nil }) })
}

func (r *rig) attach() *Host {
	r.t.Helper()
	h, err := r.tryAttach(r.relay)
	must(r.t, err)
	must(r.t, h.Status().Err)
	return h
}

// pass makes the pass that Run would make for c.
func (r *rig) pass(h *Host, c changes) {
	r.t.Helper()
	r.do(func() error {
		h.reconcile(c)
		return h.Status().Err
	})
}

// run keeps the Host running until the test ends.
func (r *rig) run(h *Host) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- r.node.Do(func() error { return h.Run(ctx, func() {}) }) }()
	r.t.Cleanup(func() {
		cancel()
		must(r.t, <-done)
	})
}

// eventually gives up before resyncPeriod, so that the full comparison cannot cover for a missed event.
func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(resyncPeriod / 2); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("waited in vain for %s", what)
		}
	}
}
