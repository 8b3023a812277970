package inspect

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/admin"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

// owners implements flowlog.Owners by asking the daemon.
func (n *Node) owners(ctx context.Context, subjects []admin.Subject) ([]report.Owner, error) {
	// If the daemon timed out in Open, asking it again would only delay the report. If none was running, one may have
	// started since.
	if n.daemon == nil && !errors.Is(n.silence, admin.ErrNoDaemon) {
		return make([]report.Owner, len(subjects)), n.errNoNames()
	}
	ctx, cancel := context.WithTimeout(ctx, daemonTimeout)
	defer cancel()
	owners, err := admin.FetchOwners(ctx, n.stateDir, subjects)
	if err != nil || len(owners) != len(subjects) {
		return make([]report.Owner, len(subjects)), errors.Join(errors.New("the daemon did not name the pods"), err)
	}
	return owners, nil
}

func (n *Node) errNoNames() error {
	return fmt.Errorf("only the daemon knows pods by name, so give an address: %w", n.silence)
}

// ResolveClient returns the addresses of a client, which is given as an IP address or as a pod of this node. An empty
// string means the node itself, and gives one zero Addr.
func (n *Node) ResolveClient(ctx context.Context, client string) ([]netip.Addr, error) {
	if addr, err := netip.ParseAddr(client); err == nil || client == "" {
		return []netip.Addr{addr.Unmap()}, nil
	}
	if n.daemon == nil {
		return nil, n.errNoNames()
	}
	ctx, cancel := context.WithTimeout(ctx, daemonTimeout)
	defer cancel()
	addrs, err := admin.FetchPodAddresses(ctx, n.stateDir, report.Qualify(client))
	if err == nil && len(addrs) == 0 {
		err = fmt.Errorf("--from: %q is neither an IP address nor a pod with an address of its own on this node", client)
	}
	return addrs, err
}

// ResolveService returns a cluster IP and port of "namespace/name:port", and the protocol of that port. The port is a
// name or a number, and may be left out if there is only one. A protocol of 0 prefers TCP. The cluster IP is in the
// family of one of the clients.
func (n *Node) ResolveService(
	target string, protocol model.Protocol, clients []netip.Addr,
) (netip.AddrPort, model.Protocol, error) {
	if n.kernel == nil {
		return netip.AddrPort{}, 0, errNotSynced
	}
	ports, err := n.kernel.Ports()
	if err != nil {
		return netip.AddrPort{}, 0, err
	}
	return resolveService(ports, target, protocol, clients)
}

func resolveService(
	ports []datapath.Port, target string, protocol model.Protocol, clients []netip.Addr,
) (netip.AddrPort, model.Protocol, error) {
	service, wanted, _ := strings.Cut(report.Qualify(target), ":")
	var offered []string
	var matches []*datapath.Port
	for i := range ports {
		port := &ports[i]
		if port.Key.Service.String() != service || len(port.Frontends) == 0 {
			continue
		}
		number := strconv.Itoa(int(port.Frontends[0].Addr.Port()))
		offered = append(offered, strings.TrimSpace(fmt.Sprintf("%s %s/%s", port.Key.Name, number, port.Key.Protocol)))
		inFamily := slices.ContainsFunc(clients, func(a netip.Addr) bool {
			return !a.IsValid() || model.FamilyOf(a) == port.Key.Family
		})
		if inFamily && (wanted == "" || wanted == port.Key.Name || wanted == number) &&
			(protocol == 0 || protocol == port.Key.Protocol) {
			matches = append(matches, port)
		}
	}
	slices.SortStableFunc(matches, func(a, b *datapath.Port) int { return cmp.Compare(a.Key.Protocol, b.Key.Protocol) })
	list := strings.Join(slices.Compact(offered), ", ")
	switch {
	case len(offered) == 0:
		return netip.AddrPort{}, 0, fmt.Errorf("%q is not an address and port, such as 10.96.0.1:443 or "+
			"[fd00::1]:443, and this node serves no Service %q", target, service)
	case len(matches) == 0:
		return netip.AddrPort{}, 0, fmt.Errorf("%s has no such port in the client's IP family: it has %s", service, list)
	}
	first := matches[0].Frontends[0].Addr
	if slices.ContainsFunc(matches, func(p *datapath.Port) bool { return p.Frontends[0].Addr.Port() != first.Port() }) {
		return netip.AddrPort{}, 0, fmt.Errorf("%s has several ports, so name one as %[1]s:PORT: %s", service, list)
	}
	return first, matches[0].Key.Protocol, nil
}
