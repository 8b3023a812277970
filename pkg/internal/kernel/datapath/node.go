package datapath

import (
	"errors"
	"maps"
	"math"
	"net/netip"
	"slices"
	"strings"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostnet"
)

const (
	// dnsCacheLink is where NodeLocal DNSCache puts the DNS Service's address.
	dnsCacheLink = "nodelocaldns"
)

// SetNode implements model.Plane.
func (w *Writer) SetNode(node *model.Node) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.node = node
	return errors.Join(w.writeNodeRanges(), w.writeNode())
}

// SetHost tells the programs of the node's links and addresses.
func (w *Writer) SetHost(host *hostnet.State) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	first := w.host == nil
	w.host = host
	err := w.writeNode()
	if first {
		err = errors.Join(err, w.refreshAddresses())
	}
	return err
}

func (w *Writer) writeNode() error {
	err := errors.Join(w.writeNodeFlags(), w.writeLinks(), w.writeSettings())
	w.writeTableNode()
	return errors.Join(err, w.commitTable())
}

func (w *Writer) writeNodeRanges() error {
	var keys []bpf.CRangeKey
	for _, prefix := range w.node.Pods.Ranges {
		keys = append(keys, toRange(bpf.CRangeKindRANGE_PODS, 0, prefix))
	}
	if w.node.DropUnallocated {
		for _, prefix := range w.node.ServiceRanges {
			keys = append(keys, toRange(bpf.CRangeKindRANGE_SERVICES, 0, prefix))
		}
	}
	w.nodeRanges = append(w.nodeRanges, keys...)
	if err := w.writeRanges(keys); err != nil {
		return err
	}
	if err := w.retireRanges(w.nodeRanges, keys); err != nil {
		return err
	}
	w.nodeRanges = keys
	return nil
}

func (w *Writer) writeNodeFlags() error {
	flags := map[bpf.CAddress]bpf.CAddressFlag{}
	// Start each known address at zero, so that one that has left the node is refreshed below and loses its flags in
	// the map.
	for address := range w.nodeFlags {
		flags[address] = 0
	}
	for _, a := range w.localAddresses() {
		flags[toAddress(a.Addr)] |= w.localFlags(a)
	}
	before := w.nodeFlags
	w.nodeFlags = flags
	for address := range flags {
		if err := w.refreshAddress(address); err != nil {
			return err
		}
	}
	maps.DeleteFunc(flags, func(_ bpf.CAddress, f bpf.CAddressFlag) bool { return f == 0 })
	// Source ranges may now admit the node, or no longer.
	if !maps.Equal(before, flags) {
		w.touchLoadBalancers()
	}
	return nil
}

// localAddresses returns the node's addresses. Before the first SetHost, they are those that an earlier daemon left in
// the map.
func (w *Writer) localAddresses() []hostnet.Address {
	if w.host != nil {
		return w.host.Addresses
	}
	var addresses []hostnet.Address
	for address, flags := range w.addresses.entries {
		if bpf.CAddressFlag(flags)&bpf.CAddressFlagADDRESS_LOCAL != 0 {
			addresses = append(addresses, hostnet.Address{Addr: fromAddress(address)})
		}
	}
	return addresses
}

func (w *Writer) localFlags(a hostnet.Address) bpf.CAddressFlag {
	// A reply from an IPv6 link-local address would need to know its link.
	usable := a.Addr.Is4() || !a.Addr.IsLinkLocalUnicast()
	return bpf.CAddressFlagADDRESS_LOCAL |
		flagIf(usable && w.node.ServesNodePorts(a.Addr), bpf.CAddressFlagADDRESS_NODE_PORTS) |
		flagIf(a.Link == dnsCacheLink, bpf.CAddressFlagADDRESS_CACHE)
}

func (w *Writer) writeLinks() error {
	if w.host == nil {
		return nil
	}
	want := map[uint32]bpf.CLink{}
	for i := range w.host.Links {
		want[uint32(w.host.Links[i].Index)] = linkEntry(&w.host.Links[i], w.node.Pods)
	}
	var errs []error
	for index := range w.links.entries {
		if _, wanted := want[index]; !wanted {
			errs = append(errs, w.links.remove(index))
		}
	}
	for index, link := range want {
		errs = append(errs, w.links.set(index, link))
	}
	return errors.Join(append(errs, w.summarizeLinks())...)
}

// summarizeLinks copies the links' flags to the array link_summaries, which eBPF reads faster than the hash map links.
// The index is the ifindex modulo the array's size. In a collision the highest ifindex wins, and eBPF finds the others
// in links.
func (w *Writer) summarizeLinks() error {
	summaries := make([]uint64, len(w.summaries.entries))
	for index, link := range w.links.entries {
		place := int(index) % len(summaries)
		summaries[place] = max(summaries[place], uint64(index)<<32|uint64(link.Flags))
	}
	for place, summary := range summaries {
		if err := w.summaries.set(uint32(place), summary); err != nil {
			return err
		}
	}
	return nil
}

func linkEntry(link *hostnet.Link, pods model.PodDetector) bpf.CLink {
	var entry bpf.CLink
	// To netfilter, a packet from a bridge port comes in on the bridge. So detect pods by the bridge's name, as
	// kube-proxy does.
	routedName := link.Name
	if link.Bridge != nil {
		routedName, entry.BridgeIfindex = link.Bridge.Name, uint32(link.Bridge.Index)
		copy(entry.BridgeMac[:], link.Bridge.MAC)
	}
	detected := routedName == pods.Bridge || pods.InterfacePrefix != "" &&
		strings.HasPrefix(routedName, pods.InterfacePrefix)
	entry.Flags = uint16(bpf.CLinkFlagLINK_KNOWN | flagIf(link.MAC != nil, bpf.CLinkFlagLINK_ETHERNET) |
		flagIf(link.Loopback, bpf.CLinkFlagLINK_LOOPBACK) |
		flagIf(link.Bridge != nil, bpf.CLinkFlagLINK_BRIDGED) |
		flagIf(link.Pod, bpf.CLinkFlagLINK_POD) |
		flagIf(detected, bpf.CLinkFlagLINK_DETECTED) |
		flagIf(link.Peer, bpf.CLinkFlagLINK_PEER) |
		flagIf(link.PlainIngress, bpf.CLinkFlagLINK_PLAIN_INGRESS) |
		flagIf(link.PlainEgress, bpf.CLinkFlagLINK_PLAIN_EGRESS))
	return entry
}

func (w *Writer) writeSettings() error {
	settings, pods := w.settings.entries[0], w.node.Pods
	settings.Epoch++
	settings.MasqueradeAll = w.node.MasqueradeAll
	for i, family := range model.Families() {
		hasRange := slices.ContainsFunc(pods.Ranges, func(p netip.Prefix) bool {
			return model.FamilyOf(p.Addr()) == family
		})
		settings.DetectsPods[i] = hasRange || pods.Bridge != "" || pods.InterfacePrefix != ""
	}
	if w.host != nil {
		settings.RelayIfindex, settings.Ipsec = uint32(w.host.RelayIndex), w.host.IPsec
		settings.BridgeNetfilter = w.host.BridgeNetfilter
		settings.EstablishedMs = uint32(min(w.host.EstablishedTimeout.Milliseconds(), math.MaxInt32))
	}
	return w.settings.set(0, settings)
}
