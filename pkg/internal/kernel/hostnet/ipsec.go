package hostnet

import (
	"errors"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/internal/nlquery"
)

// tunnelPorts are those of VXLAN, by the standard and by Linux's default, and of Geneve.
var tunnelPorts = []int{4789, 8472, 6081}

// IPsecCoversFlows reports whether an IPsec policy could select a Service's packets
// by their own addresses. eBPF would then see them only as ciphertext on the way out.
func IPsecCoversFlows() (bool, error) {
	policies, err := nlquery.Dump("IPsec policies", func() ([]netlink.XfrmPolicy, error) {
		return netlink.XfrmPolicyList(netlink.FAMILY_ALL)
	})
	if err != nil && !errors.Is(err, unix.EPROTONOSUPPORT) {
		return false, err
	}
	return slices.ContainsFunc(policies, coversFlows), nil
}

func coversFlows(policy netlink.XfrmPolicy) bool {
	switch {
	case policy.Ifid != 0: // it applies inside an xfrm interface, on which tc still sees plaintext
		return false
	case policy.Dir >= netlink.XFRM_SOCKET_IN: // it is one socket's, such as an IKE daemon's
		return false
	case policy.Proto == unix.IPPROTO_UDP:
		return !slices.Contains(tunnelPorts, policy.DstPort) && !slices.Contains(tunnelPorts, policy.SrcPort)
	}
	return policy.Proto == 0 || policy.Proto == unix.IPPROTO_TCP || policy.Proto == unix.IPPROTO_SCTP
}
