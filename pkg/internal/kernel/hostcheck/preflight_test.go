package hostcheck

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/netlab"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/nftables"
)

func expectUnmet(t *testing.T, err error, problem, fix string) {
	t.Helper()
	unmet, ok := errors.AsType[*Unmet](err)
	if !ok || !strings.Contains(unmet.Problem, problem) || unmet.Fix != fix {
		t.Errorf("want a problem with %q and the fix %q, got %v", problem, fix, err)
	}
}

// On a kernel that has just booted, as under QEMU, no module of netfilter is loaded yet.
func TestPreflightPassesAndTheTrialLeavesNothing(t *testing.T) {
	bpffs := t.TempDir()
	unmount, err := netlab.MountBPF(bpffs)
	if err != nil {
		t.Fatal(err)
	}
	defer unmount()
	if err := errors.Join(Preflight(bpffs), TrySetup(), TrySetup()); err != nil {
		t.Fatal(err)
	}
	if table, _, err := nftables.Present(); table || err != nil {
		t.Errorf("the trial's table is on the node: %t, %v", table, err)
	}
}

func TestEBPFsOwnCapabilitiesAreNotEnough(t *testing.T) {
	const network = 1<<unix.CAP_NET_ADMIN | 1<<unix.CAP_NET_RAW
	expectUnmet(t, checkCapabilities(network|1<<unix.CAP_BPF|1<<unix.CAP_PERFMON), "lacks CAP_SYS_ADMIN", privilegeFix)
	expectUnmet(t, checkCapabilities(1<<unix.CAP_SYS_ADMIN), "lacks CAP_NET_ADMIN, CAP_NET_RAW", privilegeFix)
	if err := checkCapabilities(network | 1<<unix.CAP_SYS_ADMIN); err != nil {
		t.Error(err)
	}
}

func TestAFunctionThatTheKernelLacks(t *testing.T) {
	if err := haveFunctions("no_such_module", "tcp_sendmsg"); err != nil {
		t.Errorf("a function that is built in: %v", err)
	}
	if err := haveFunctions("nf_conntrack", "bpf_no_such_function"); !errors.Is(err, ebpf.ErrNotSupported) {
		t.Errorf("want ErrNotSupported, got %v", err)
	}
}

func TestEachLackIsNamedAndEachFixOnce(t *testing.T) {
	lacking := fmt.Errorf("probe: %w", ebpf.ErrNotSupported)
	err := checkFeatures([]feature{
		{"a", "boot", lacking}, {"b", "unused", nil}, {"c", "boot", unix.ENOSYS}, {"d", "load", lacking},
	})
	expectUnmet(t, err, "lacks a, c, d", "boot; load")
	expectUnmet(t, checkFeatures([]feature{{"a", "boot", unix.EPERM}}), "refuses a", privilegeFix)
}
