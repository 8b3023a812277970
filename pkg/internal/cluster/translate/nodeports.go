package translate

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/object"
)

// NodePortAddresses says which local addresses serve NodePorts. The zero value
// means all of them.
type NodePortAddresses struct {
	all, primary, localhost bool
	ranges                  []netip.Prefix
}

// ParseNodePortAddresses reads the entries of --nodeport-addresses: any mix of
// CIDRs and the keywords primary, localhost and all.
func ParseNodePortAddresses(entries []string) (NodePortAddresses, error) {
	var parsed NodePortAddresses
	for _, entry := range entries {
		entry = strings.TrimSpace(entry)
		switch entry {
		case "":
		case "all":
			parsed.all = true
		case "primary":
			parsed.primary = true
		case "localhost":
			parsed.localhost = true
		default:
			prefix, ok := object.ParsePrefix(entry)
			if !ok {
				return NodePortAddresses{}, fmt.Errorf("%q is not a CIDR, primary, localhost or all", entry)
			}
			parsed.ranges = append(parsed.ranges, prefix)
		}
	}
	return parsed, nil
}

// resolve spells the choice out for a node whose primary addresses are nodeIPs.
func (a NodePortAddresses) resolve(nodeIPs []netip.Addr) []netip.Prefix {
	var ranges []netip.Prefix
	for _, family := range model.Families() {
		ranges = append(ranges, a.resolveFamily(family, nodeIPs)...)
	}
	return ranges
}

func (a NodePortAddresses) resolveFamily(family model.Family, nodeIPs []netip.Addr) []netip.Prefix {
	ranges := prefixesOf(family, a.ranges)
	if addr, found := firstOf(family, nodeIPs); found && a.primary && !addr.IsLoopback() {
		ranges = append(ranges, netip.PrefixFrom(addr, addr.BitLen()))
	}
	if a.localhost {
		ranges = append(ranges, loopbackRange(family))
	}
	// As in kube-proxy, a family that is left without a range is unrestricted.
	if a.all || len(ranges) == 0 {
		return []netip.Prefix{netip.PrefixFrom(family.Unspecified(), 0)}
	}
	return ranges
}

func loopbackRange(family model.Family) netip.Prefix {
	if family == model.IPv4 {
		return netip.MustParsePrefix("127.0.0.0/8")
	}
	return netip.PrefixFrom(netip.IPv6Loopback(), 128)
}

func prefixesOf(family model.Family, prefixes []netip.Prefix) []netip.Prefix {
	var found []netip.Prefix
	for _, prefix := range prefixes {
		if model.FamilyOf(prefix.Addr()) == family {
			found = append(found, prefix)
		}
	}
	return found
}

func firstOf(family model.Family, addrs []netip.Addr) (netip.Addr, bool) {
	i := slices.IndexFunc(addrs, func(addr netip.Addr) bool { return model.FamilyOf(addr) == family })
	if i < 0 {
		return netip.Addr{}, false
	}
	return addrs[i], true
}
