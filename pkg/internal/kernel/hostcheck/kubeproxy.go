package hostcheck

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/internal/nlquery"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/internal/xtables"
)

const (
	// servicesChain is in the nat table in the iptables and ipvs modes. The
	// kubelet has KUBE- chains too, but never this one.
	servicesChain  = "KUBE-SERVICES"
	kubeProxyTable = "kube-proxy"
	kubeProxyLink  = "kube-ipvs0"
)

// KubeProxyRules names what is on the node of kube-proxy's rules, in any of its
// modes. The empty chains that kube-proxy makes before its first sync do not
// count. A call costs the same however many rules there are.
func KubeProxyRules() ([]string, error) {
	var found []string
	for _, family := range model.Families() {
		chain := fmt.Sprintf("%s chain %s", family, servicesChain)
		for _, place := range []struct {
			backend, name string
			has           func(model.Family) (bool, error)
		}{
			{"nftables", fmt.Sprintf("%s table %s", family, kubeProxyTable), hasKubeProxyTable},
			{"iptables-nft", chain, hasNftServicesChain},
			{"iptables-legacy", chain, hasLegacyServicesChain},
		} {
			if has, err := place.has(family); err != nil {
				return nil, fmt.Errorf("look for kube-proxy's rules in %s: %w", place.backend, err)
			} else if has {
				found = append(found, place.backend+" "+place.name)
			}
		}
	}
	// In ipvs mode this dummy link has every cluster IP as an address. While it exists, the node takes them all for
	// local.
	if _, err := netlink.LinkByName(kubeProxyLink); err == nil {
		found = append(found, "ipvs link "+kubeProxyLink)
	} else if !nlquery.IsGone(err) {
		return nil, fmt.Errorf("look for link %s: %w", kubeProxyLink, err)
	}
	return found, nil
}

func hasKubeProxyTable(family model.Family) (bool, error) {
	return hasNftRule(family, textAttribute(unix.NFTA_RULE_TABLE, kubeProxyTable))
}

func hasNftServicesChain(family model.Family) (bool, error) {
	return hasNftRule(family, textAttribute(unix.NFTA_RULE_TABLE, "nat"),
		textAttribute(unix.NFTA_RULE_CHAIN, servicesChain))
}

// hasNftRule reports whether the table or chain that place names has any rule. It starts a dump and closes the socket
// after the first reply, so its cost does not depend on the number of rules.
func hasNftRule(family model.Family, place ...*nl.RtAttr) (bool, error) {
	socket, err := nl.Subscribe(unix.NETLINK_NETFILTER)
	if errors.Is(err, unix.EPROTONOSUPPORT) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	defer socket.Close()
	// The NFPROTO and AF numbers agree.
	request := nftRequest(unix.NFT_MSG_GETRULE, unix.NLM_F_DUMP, uint8(nlquery.AddressFamily(family)), place...)
	if err := socket.Send(request); err != nil {
		return false, err
	}
	replies, _, err := socket.Receive()
	if err != nil || len(replies) == 0 {
		return false, err
	}
	if first := replies[0]; first.Header.Type == unix.NLMSG_ERROR {
		if err := statusOf(first); !lacksSubsystem(err) {
			return false, err
		}
	}
	return replies[0].Header.Type == unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_NEWRULE, nil
}

// servedNAT holds the summary of each family's nat table when it last had kube-proxy's rules.
// An unchanged summary saves reading the table, which can only be read whole and with those rules runs to megabytes.
var servedNAT = map[model.Family]*atomic.Pointer[xtables.Summary]{model.IPv4: {}, model.IPv6: {}}

func hasLegacyServicesChain(family model.Family) (bool, error) {
	nat := xtables.Table{Family: family, Name: "nat"}
	tables, err := xtables.Tables()
	if err != nil || !slices.Contains(tables, nat) {
		return false, err
	}
	version, err := nat.Summary()
	if err != nil {
		return false, err
	}
	if served := servedNAT[family].Load(); served != nil && *served == version {
		return true, nil
	}
	entries := 0
	version, err = nat.EachEntry(func(entry xtables.Entry) {
		if entry.Chain == servicesChain {
			entries++
		}
	})
	if err != nil || entries <= 1 { // An empty chain has one entry, which returns.
		return false, err
	}
	servedNAT[family].Store(&version)
	return true, nil
}
