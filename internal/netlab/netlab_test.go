package netlab_test

import (
	"errors"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/internal/netlab"
	"github.com/sluice-proxy/sluice/internal/netlab/echo"
)

func TestMain(m *testing.M) { netlab.Main(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func namespace(t *testing.T, name string) *netlab.Namespace {
	t.Helper()
	ns, err := netlab.New(name)
	must(t, err)
	t.Cleanup(ns.Close)
	return ns
}

func prefixes(texts ...string) []netip.Prefix {
	var all []netip.Prefix
	for _, text := range texts {
		all = append(all, netip.MustParsePrefix(text))
	}
	return all
}

func ask(
	t *testing.T, from *netlab.Namespace, network string, to netip.AddrPort, timeout time.Duration,
) (echo.Reply, error) {
	t.Helper()
	conn, err := from.DialContext(t.Context(), network, to.String())
	must(t, err)
	defer conn.Close()
	return echo.NewConn(conn, timeout).Ask()
}

func TestMasqueradeAndSilence(t *testing.T) {
	pod, node, outside := namespace(t, "pod"), namespace(t, "node"), namespace(t, "outside")
	gateways, uplink, far := prefixes("10.0.0.1/24", "fd00::1/64"), prefixes("192.0.2.1/24", "2001:db8::1/64"),
		prefixes("192.0.2.2/24", "2001:db8::2/64")
	must(t, node.AddBridge("br0", 0, gateways...))
	must(t, netlab.Connect(netlab.End{In: node, Name: "veth0", Bridge: "br0"},
		netlab.End{In: pod, Name: "eth0", Addresses: prefixes("10.0.0.2/24", "fd00::2/64")}, 0))
	must(t, netlab.Connect(netlab.End{In: node, Name: "eth0", Addresses: uplink},
		netlab.End{In: outside, Name: "eth0", Addresses: far}, 0))
	must(t, errors.Join(node.Forward(), node.Masquerade(gateways...), node.DropInvalid(), pod.SetOffloads("eth0", false)))

	for i, gateway := range gateways {
		must(t, pod.SetRoutes(netlab.Route{To: netlab.Everywhere(gateway.Addr()), Via: gateway.Addr()}))
		at := netip.AddrPortFrom(far[i].Addr(), 80)
		server, err := echo.Serve(outside, "far", at)
		must(t, err)
		t.Cleanup(server.Close)

		must(t, outside.SetSilent(true))
		if _, err := ask(t, pod, "udp", at, 100*time.Millisecond); !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("a silent host at %s gave %v, want a timeout", at, err)
		}
		must(t, outside.SetSilent(false))
		for _, network := range []string{"tcp", "udp"} {
			reply, err := ask(t, pod, network, at, time.Minute)
			must(t, err)
			if reply.Server != "far" || reply.Source.Addr() != uplink[i].Addr() {
				t.Errorf("%s to %s: got %+v, want far to see %s", network, at, reply, uplink[i].Addr())
			}
		}
	}
	if drops, err := node.InvalidDrops(); drops != 0 || err != nil {
		t.Errorf("InvalidDrops() = %d, %v", drops, err)
	}
}

func TestSysctlsStayInside(t *testing.T) {
	a, b := namespace(t, "a"), namespace(t, "b")
	must(t, a.Forward())
	for ns, want := range map[*netlab.Namespace]string{a: "1", b: "0"} {
		if got, err := ns.Sysctl("net.ipv4.ip_forward"); got != want {
			t.Errorf("ip_forward in %s = %q, %v; want %s", ns.Name(), got, err, want)
		}
	}
	if err := a.SetSysctls("kernel.no_such_setting=1"); err == nil || !strings.Contains(err.Error(), "want net.") {
		t.Errorf("a machine-wide setting gave %v, want a refusal", err)
	}
}

func TestProgramsRunInside(t *testing.T) {
	ns := namespace(t, "a")
	want, err := os.Readlink(ns.Path())
	must(t, err)
	var out strings.Builder
	cmd := exec.CommandContext(t.Context(), "readlink", "/proc/self/ns/net")
	cmd.Stdout = &out
	must(t, ns.Run(cmd))
	if got := strings.TrimSpace(out.String()); got != want {
		t.Errorf("the program ran in %s, want %s", got, want)
	}
}

func TestTerminateWakesAFrozenProcess(t *testing.T) {
	p, err := namespace(t, "a").Start(exec.CommandContext(t.Context(), "sleep", "600"))
	must(t, err)
	p.Signal(syscall.SIGSTOP)
	if err := p.Terminate(time.Minute); err == nil || err.Error() != "signal: terminated" {
		t.Errorf("Terminate() = %v, want death by SIGTERM", err)
	}
}

func TestVerifyNoticesDamage(t *testing.T) {
	const size = 100_000
	good := make([]byte, size)
	_, _ = echo.Pattern(1).Read(good)
	must(t, echo.Verify(strings.NewReader(string(good)), 1, size))
	for name, stream := range map[string]string{
		"cut short": string(good[:size-1]),
		"changed":   string(good[:size-1]) + string([]byte{^good[size-1]}),
		"repeated":  string(good[:10]) + string(good),
	} {
		if echo.Verify(strings.NewReader(stream), 1, size) == nil {
			t.Errorf("a stream that was %s passed", name)
		}
	}
}
