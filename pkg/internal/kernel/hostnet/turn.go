package hostnet

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/internal/nlquery"
)

// turnMTU is the largest that a veth takes, so that any packet can turn round.
const turnMTU = 65535

// turnAddress is on TurnLink only because, with rp_filter on, the kernel refuses
// packets on a link that has no address. Being a loopback address it is the
// node's already, and nothing picks it as a source or can reach it from outside.
var turnAddress = netip.MustParsePrefix("127.255.255.254/32")

type setting struct{ name, value string }

// turnSettings let packets from the node's own addresses in, and onward.
var turnSettings = []setting{
	{"ipv4/conf/" + TurnLink + "/accept_local", "1"},
	// The kernel takes the larger of this and all.rp_filter, and 2 is the lenient one.
	{"ipv4/conf/" + TurnLink + "/rp_filter", "2"},
	{"ipv4/conf/" + TurnLink + "/forwarding", "1"},
	{"ipv4/conf/" + TurnLink + "/send_redirects", "0"},
}

// turnSettings6 keep IPv6 running on TurnLink with no address, and so in silence.
var turnSettings6 = []setting{
	{"ipv6/conf/" + TurnLink + "/addr_gen_mode", "1"},
	{"ipv6/conf/" + TurnLink + "/accept_ra", "0"},
	{"ipv6/conf/" + TurnLink + "/disable_ipv6", "0"},
	{"ipv6/conf/" + TurnLinkPeer + "/disable_ipv6", "1"},
}

func (k *kernel) hasTurn() bool {
	_, err := k.LinkByName(TurnLink)
	return err == nil
}

// keepTurn looks after the veth pair.
func (k *keeper) keepTurn() (changed bool, err error) {
	ends, changed, err := k.kernel.turnEnds()
	if err != nil {
		return false, err
	}
	settings := turnSettings
	if k.seen.ipv6 {
		settings = slices.Concat(settings, turnSettings6)
	}
	for _, s := range settings {
		set, err := setSysctl(s.name, s.value)
		if err != nil {
			return false, err
		}
		changed = changed || set
	}
	for _, end := range ends {
		raised, err := k.kernel.raise(end)
		if err != nil {
			return false, fmt.Errorf("set up link %s: %w", end.Attrs().Name, err)
		}
		changed = changed || raised
	}
	switch err := k.kernel.AddrAdd(ends[0], &netlink.Addr{IPNet: toIPNet(turnAddress), Scope: unix.RT_SCOPE_HOST}); {
	case err == nil:
		changed = true
	case !errors.Is(err, unix.EEXIST):
		return false, fmt.Errorf("add address to link %s: %w", TurnLink, err)
	}
	if changed {
		k.corrected(PartLink, TurnLink)
	}
	return changed, nil
}

// turnEnds returns TurnLink and its peer, and makes them anew unless both are there.
func (k *kernel) turnEnds() (ends [2]netlink.Link, made bool, err error) {
	if ends, err = k.findTurn(); !nlquery.IsGone(err) {
		return ends, false, err
	}
	if err := k.deleteTurn(); err != nil {
		return ends, false, err
	}
	// Given addresses keep udev from assigning its own.
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU, attrs.HardwareAddr = TurnLink, turnMTU, net.HardwareAddr{0x02, 's', 'l', 'c', 'e', 0}
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerHardwareAddr = TurnLinkPeer, net.HardwareAddr{0x02, 's', 'l', 'c', 'e', 1}
	if err := k.LinkAdd(veth); errors.Is(err, unix.EOPNOTSUPP) {
		return ends, false, fmt.Errorf("add link %s: %w (the kernel needs CONFIG_VETH: run `modprobe veth`)", TurnLink, err)
	} else if err != nil {
		return ends, false, fmt.Errorf("add link %s: %w", TurnLink, err)
	}
	ends, err = k.findTurn()
	return ends, true, err
}

func (k *kernel) findTurn() (ends [2]netlink.Link, err error) {
	for i, name := range [...]string{TurnLink, TurnLinkPeer} {
		if ends[i], err = k.LinkByName(name); err != nil {
			return ends, fmt.Errorf("read link %s: %w", name, err)
		}
		if kind := ends[i].Type(); kind != "veth" {
			return ends, fmt.Errorf("link %s is a %s that sluice did not make: rename it", name, kind)
		}
	}
	return ends, nil
}

// raise brings one end up with its MTU and without ARP.
func (k *kernel) raise(end netlink.Link) (changed bool, err error) {
	attrs := end.Attrs()
	if attrs.MTU == turnMTU && attrs.RawFlags&(unix.IFF_UP|unix.IFF_NOARP) == unix.IFF_UP|unix.IFF_NOARP {
		return false, nil
	}
	return true, errors.Join(k.LinkSetMTU(end, turnMTU), k.LinkSetARPOff(end), k.LinkSetMulticastOff(end), k.LinkSetUp(end))
}

// deleteTurn removes the pair, by whichever end is still in this namespace.
func (k *kernel) deleteTurn() error {
	for _, name := range [...]string{TurnLink, TurnLinkPeer} {
		end, err := k.LinkByName(name)
		if err == nil && end.Type() == "veth" {
			err = k.LinkDel(end)
		}
		if err != nil && !nlquery.IsGone(err) {
			return fmt.Errorf("delete link %s: %w", name, err)
		}
	}
	return nil
}
