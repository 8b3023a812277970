// Package hostcheck examines the node and changes nothing: whether sluice can run
// there, and what other software has set up.
package hostcheck

import (
	"errors"
	"fmt"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/features"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostnet"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/internal/nlquery"
)

// Unmet is a requirement that the node does not meet.
type Unmet struct {
	Problem, Fix string
}

func (u *Unmet) Error() string { return u.Problem + ": " + u.Fix }

// Preflight returns the first reason why sluice cannot run here, as an *Unmet.
// It changes nothing.
func Preflight(bpffs string) error {
	if err := CheckPrivileges(); err != nil {
		return err
	}
	if err := CheckKernel(); err != nil {
		return err
	}
	return CheckBPFFS(bpffs)
}

// CheckPrivileges returns an *Unmet that names the capabilities the process lacks.
func CheckPrivileges() error {
	var sets [2]unix.CapUserData
	if err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]); err != nil {
		return fmt.Errorf("read capabilities: %w", err)
	}
	return checkCapabilities(uint64(sets[1].Effective)<<32 | uint64(sets[0].Effective))
}

const privilegeFix = "run sluice as root on the node, or in a privileged container"

func checkCapabilities(effective uint64) error {
	var missing []string
	for _, need := range []struct {
		name  string
		anyOf uint64
	}{
		{"CAP_NET_ADMIN", 1 << unix.CAP_NET_ADMIN},
		{"CAP_NET_RAW", 1 << unix.CAP_NET_RAW},
		{"CAP_BPF", 1<<unix.CAP_BPF | 1<<unix.CAP_SYS_ADMIN},
		{"CAP_PERFMON", 1<<unix.CAP_PERFMON | 1<<unix.CAP_SYS_ADMIN},
	} {
		if effective&need.anyOf == 0 {
			missing = append(missing, need.name)
		}
	}
	if len(missing) > 0 {
		return &Unmet{Problem: "the process lacks " + strings.Join(missing, ", "), Fix: privilegeFix}
	}
	return nil
}

// CheckKernel returns an *Unmet that names the features the kernel lacks. It goes
// by probes and not by the version, since distributions port features back.
func CheckKernel() error {
	helper := func(fn asm.BuiltinFunc) error { return features.HaveProgramHelper(ebpf.SchedCLS, fn) }
	var missing []string
	for _, feature := range []struct {
		name string
		err  error
	}{
		{"tc eBPF programs (CONFIG_BPF_SYSCALL, CONFIG_NET_CLS_BPF)", features.HaveProgramType(ebpf.SchedCLS)},
		{"sk_lookup programs", features.HaveProgramType(ebpf.SkLookup)},
		{"socket maps", features.HaveMapType(ebpf.SockMap)},
		{"prefix maps", features.HaveMapType(ebpf.LPMTrie)},
		{"bpf_redirect_peer", helper(asm.FnRedirectPeer)},
		{"bpf_loop", helper(asm.FnLoop)},
		{"policy routing (CONFIG_IP_MULTIPLE_TABLES)", havePolicyRouting(unix.AF_INET)},
		{"IPv6 policy routing (CONFIG_IPV6_MULTIPLE_TABLES)", havePolicyRouting(unix.AF_INET6)},
	} {
		switch {
		case errors.Is(feature.err, unix.EPERM):
			return &Unmet{Problem: "the kernel refuses eBPF to this process, as it does in a user namespace or under a seccomp filter", Fix: privilegeFix}
		case errors.Is(feature.err, ebpf.ErrNotSupported), errors.Is(feature.err, unix.ENOSYS):
			missing = append(missing, feature.name)
		case feature.err != nil:
			return fmt.Errorf("probe the kernel for %s: %w", feature.name, feature.err)
		}
	}
	if len(missing) > 0 {
		return &Unmet{Problem: "the kernel lacks " + strings.Join(missing, ", "), Fix: "boot a distribution's Linux 6.1 or later"}
	}
	return nil
}

func havePolicyRouting(family int) error {
	if family == unix.AF_INET6 && !hostnet.HasIPv6() {
		return nil
	}
	_, err := nlquery.Dump("routing rules", func() ([]netlink.Rule, error) { return netlink.RuleList(family) })
	if errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.EOPNOTSUPP) {
		return ebpf.ErrNotSupported
	}
	return err
}
