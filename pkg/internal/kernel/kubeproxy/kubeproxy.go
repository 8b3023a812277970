// Package kubeproxy removes what a stopped kube-proxy has left in the kernel, in
// any of its modes. It needs no other program.
package kubeproxy

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/internal/nlquery"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/internal/xtables"
)

// RemoveRules removes kube-proxy's rules. It leaves those of the kubelet, the CNI and any policy engine, although some
// of their chains begin with KUBE- too.
func RemoveRules() error {
	// The sets of the ipvs mode can go only after the rules that use them.
	return errors.Join(removeFromNftables(), removeFromLegacy(), removeIPVS())
}

var (
	chainNames = []string{
		"KUBE-SERVICES", "KUBE-EXTERNAL-SERVICES", "KUBE-NODEPORTS", "KUBE-FORWARD", "KUBE-PROXY-FIREWALL",
		"KUBE-PROXY-CANARY",
		"KUBE-NODE-PORT", "KUBE-LOAD-BALANCER", "KUBE-SOURCE-RANGES-FIREWALL", "KUBE-IPVS-FILTER", "KUBE-IPVS-OUT-FILTER",
	}
	chainPrefixes = []string{"KUBE-SVC-", "KUBE-SVL-", "KUBE-EXT-", "KUBE-FW-", "KUBE-SEP-", "KUBE-XLB-"}
	// iptablesTables are those in which kube-proxy has chains.
	iptablesTables = []string{"filter", "nat", "mangle"}
)

// One chain sets the mark, and the other masquerades what has it.
const markChain, masqueradeChain = "KUBE-MARK-MASQ", "KUBE-POSTROUTING"

func isOwn(chain string) bool {
	return slices.Contains(chainNames, chain) ||
		slices.ContainsFunc(chainPrefixes, func(p string) bool { return strings.HasPrefix(chain, p) })
}

// chooseChains picks kube-proxy's chains. markChain and masqueradeChain stay if another program's chain jumps to
// markChain, as the CNI's portmap plugin can.
func chooseChains(chains []string, jumps []xtables.Jump) map[string]bool {
	isShared := slices.ContainsFunc(jumps, func(j xtables.Jump) bool { return j.To == markChain && !isOwn(j.From) })
	doomed := map[string]bool{}
	for _, chain := range chains {
		if isOwn(chain) || !isShared && (chain == markChain || chain == masqueradeChain) {
			doomed[chain] = true
		}
	}
	return doomed
}

func removeFromLegacy() error {
	tables, err := xtables.Tables()
	for _, table := range tables {
		if slices.Contains(iptablesTables, table.Name) {
			err = errors.Join(err, table.RemoveChains(chooseChains))
		}
	}
	return err
}

// removeIPVS flushes every virtual server, as `kube-proxy --cleanup` does.
func removeIPVS() error {
	link, err := netlink.LinkByName("kube-ipvs0")
	if nlquery.IsGone(err) {
		return nil
	}
	if err != nil {
		return err
	}
	if err := errors.Join(flushVirtualServers(), removeSets()); err != nil {
		return err
	}
	return netlink.LinkDel(link)
}

func flushVirtualServers() error {
	const setFlush = 64 + 1024 + 64 + 5 // IP_VS_SO_SET_FLUSH
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	// A kernel without IPVS does not know the option.
	if err := unix.SetsockoptString(fd, unix.IPPROTO_IP, setFlush, ""); err != nil && !errors.Is(err, unix.ENOPROTOOPT) {
		return fmt.Errorf("flush the IPVS table: %w", err)
	}
	return nil
}

// setPrefixes leave out kube-router's sets, which begin with KUBE-SRC- and KUBE-DST-.
var setPrefixes = []string{
	"LOOP-BACK", "CLUSTER-IP", "EXTERNAL-IP", "LOAD-BALANCER", "NODE-PORT", "HEALTH-CHECK", "IPVS-IPS",
}

func removeSets() error {
	sets, err := netlink.IpsetListAll()
	for i := range sets {
		name, isKube := strings.CutPrefix(sets[i].SetName, "KUBE-")
		name = strings.TrimPrefix(name, "6-")
		if isKube && slices.ContainsFunc(setPrefixes, func(p string) bool { return strings.HasPrefix(name, p) }) {
			// A large set appears several times in the dump, so ENOENT means that it has just been destroyed.
			if destroyErr := netlink.IpsetDestroy(sets[i].SetName); !errors.Is(destroyErr, unix.ENOENT) {
				err = errors.Join(err, destroyErr)
			}
		}
	}
	if err != nil {
		return fmt.Errorf("remove the IP sets of the ipvs mode: %w", err)
	}
	return nil
}
