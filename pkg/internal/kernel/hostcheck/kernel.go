package hostcheck

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/btf"
	"github.com/cilium/ebpf/features"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/conntrack"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostnet"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/internal/nlquery"
)

const kernelFix = "boot a distribution's Linux 6.1 or later"

// feature is the outcome of one probe. Its error is ebpf.ErrNotSupported if the kernel lacks the feature.
type feature struct {
	name, fix string
	err       error
}

// CheckKernel returns an *Unmet that names the features the kernel lacks. It goes
// by probes and not by the version, since distributions port features back.
func CheckKernel() error {
	helper := func(fn asm.BuiltinFunc) error { return features.HaveProgramHelper(ebpf.SchedCLS, fn) }
	err := checkFeatures([]feature{
		{"tc eBPF programs (CONFIG_BPF_SYSCALL, CONFIG_NET_CLS_BPF)", kernelFix, features.HaveProgramType(ebpf.SchedCLS)},
		{"sk_lookup programs", kernelFix, features.HaveProgramType(ebpf.SkLookup)},
		{"socket maps", kernelFix, features.HaveMapType(ebpf.SockMap)},
		{"prefix maps", kernelFix, features.HaveMapType(ebpf.LPMTrie)},
		{"ring buffer maps", kernelFix, features.HaveMapType(ebpf.RingBuf)},
		{"bpf_redirect_peer", kernelFix, helper(asm.FnRedirectPeer)},
		{"bpf_loop", kernelFix, helper(asm.FnLoop)},
		{"policy routing (CONFIG_IP_MULTIPLE_TABLES)", kernelFix, havePolicyRouting(unix.AF_INET)},
		{"IPv6 policy routing (CONFIG_IPV6_MULTIPLE_TABLES)", kernelFix, havePolicyRouting(unix.AF_INET6)},
		{"nf_tables (CONFIG_NF_TABLES)", "run `modprobe nf_tables`", haveNftables()},
		{"conntrack (CONFIG_NF_CT_NETLINK)", "run `modprobe nf_conntrack_netlink`", haveConntrack()},
	})
	if err != nil {
		return err
	}
	// A module has BTF only while it is loaded, and haveConntrack has loaded this one.
	return checkFeatures([]feature{{
		"BTF for conntrack's eBPF functions (CONFIG_DEBUG_INFO_BTF, CONFIG_DEBUG_INFO_BTF_MODULES)",
		kernelFix + ", and leave /sys/kernel/btf readable",
		haveFunctions("nf_conntrack", "bpf_skb_ct_lookup", "bpf_ct_change_timeout", "bpf_ct_release"),
	}})
}

func checkFeatures(probed []feature) error {
	var missing, fixes []string
	for _, feature := range probed {
		switch {
		case errors.Is(feature.err, unix.EPERM):
			return &Unmet{
				Problem: "the kernel refuses " + feature.name +
					" to this process, as it does in a user namespace or under a seccomp filter",
				Fix: privilegeFix,
			}
		case errors.Is(feature.err, ebpf.ErrNotSupported), errors.Is(feature.err, unix.ENOSYS):
			missing = append(missing, feature.name)
			if !slices.Contains(fixes, feature.fix) {
				fixes = append(fixes, feature.fix)
			}
		case feature.err != nil:
			return fmt.Errorf("probe the kernel for %s: %w", feature.name, feature.err)
		}
	}
	if len(missing) > 0 {
		return &Unmet{Problem: "the kernel lacks " + strings.Join(missing, ", "), Fix: strings.Join(fixes, "; ")}
	}
	return nil
}

// havePolicyRouting probes for routing rules, which the relay's namespace needs. That namespace turns IPv6 on whenever
// the kernel has it, even if the node has disabled it.
func havePolicyRouting(family int) error {
	if family == unix.AF_INET6 && !hostnet.KernelHasIPv6() {
		return nil
	}
	_, err := nlquery.Dump("routing rules", func() ([]netlink.Rule, error) { return netlink.RuleList(family) })
	if errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.EOPNOTSUPP) {
		return ebpf.ErrNotSupported
	}
	return err
}

func haveNftables() error {
	s, _, err := openNftables()
	if errors.Is(err, errNoNftables) {
		return ebpf.ErrNotSupported
	}
	if err == nil {
		s.close()
	}
	return err
}

func haveConntrack() error {
	table, err := conntrack.Open()
	if lacksSubsystem(err) {
		return ebpf.ErrNotSupported
	}
	if err == nil {
		table.Close()
	}
	return err
}

// haveFunctions looks in the BTF of a loaded module, or else in the kernel's, which may have the module built in.
func haveFunctions(module string, names ...string) error {
	types, err := btf.LoadKernelModuleSpec(module)
	if errors.Is(err, fs.ErrNotExist) {
		types, err = btf.LoadKernelSpec()
	}
	if err != nil {
		return err
	}
	for _, name := range names {
		var function *btf.Func
		err := types.TypeByName(name, &function)
		if errors.Is(err, btf.ErrNotFound) {
			return ebpf.ErrNotSupported
		}
		if err != nil {
			return err
		}
	}
	return nil
}
