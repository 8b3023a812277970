package hostnet

import (
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/internal/nlquery"
)

// The two ends of the veth pair that joins the relay's namespace to the node.
const (
	// RelayLink is the node's end.
	RelayLink = "sluice-relay"
	// InnerLink is the relay's end.
	InnerLink = "node"
)

const (
	// relayMTU is the largest that a veth takes, so that a packet of any link fits.
	relayMTU = 65535
	// noAddressGeneration is IN6_ADDR_GEN_MODE_NONE: the link gets no IPv6 link-local address.
	noAddressGeneration = 1
)

var (
	// innerMAC is InnerLink's address, to which eBPF sends the relay's frames. With ARP off, the frames that the relay
	// sends have it as their destination too. So if the Return program is ever missing, the node drops them as another
	// host's.
	innerMAC = net.HardwareAddr{0x02, 's', 'l', 'c', 'e', 0x02}
	// outerMAC is given only to keep udev from assigning one.
	outerMAC = net.HardwareAddr{0x02, 's', 'l', 'c', 'e', 0x03}
)

// keepRelayLink looks after the veth pair and the inside of the relay's namespace.
func (k *keeper) keepRelayLink() (changed bool, err error) {
	outer, inner, err := k.findRelayLink()
	if nlquery.IsGone(err) {
		outer, inner, err = k.makeRelayLink()
	}
	if err != nil {
		return false, err
	}
	changedInside, err := k.relay.configure(inner)
	if err != nil {
		return false, fmt.Errorf("set up the relay's namespace: %w", err)
	}
	raised, err := k.kernel.raise(outer)
	if err != nil {
		return false, err
	}
	if !changedInside && !raised {
		return false, nil
	}
	k.corrected(PartLink, RelayLink)
	return true, errors.Join(k.kernel.awaitRunning(outer), k.relay.kernel.awaitRunning(inner))
}

// awaitRunning waits for the kernel to act on a link's carrier, which it does in the
// background. Until then the link drops all that it is given to send.
func (k *kernel) awaitRunning(end netlink.Link) error {
	const timeout, pause = 5 * time.Second, time.Millisecond
	for deadline := time.Now().Add(timeout); time.Now().Before(deadline); time.Sleep(pause) {
		link, err := k.LinkByIndex(end.Attrs().Index)
		if err != nil || link.Attrs().OperState == netlink.OperUp {
			return err
		}
	}
	return fmt.Errorf("link %s has no carrier after %s", end.Attrs().Name, timeout)
}

// findRelayLink returns both ends. A pair that leads to another namespace, such as
// that of a daemon that has died, counts as gone.
func (k *keeper) findRelayLink() (outer, inner netlink.Link, err error) {
	outer, err = k.kernel.LinkByName(RelayLink)
	if err != nil {
		return nil, nil, fmt.Errorf("read link %s: %w", RelayLink, err)
	}
	if kind := outer.Type(); kind != "veth" {
		return nil, nil, fmt.Errorf("link %s is a %s that sluice did not make: rename it", RelayLink, kind)
	}
	relayID, err := k.kernel.GetNetNsIdByFd(k.relay.fd())
	if err != nil {
		return nil, nil, fmt.Errorf("identify the relay's namespace: %w", err)
	}
	if relayID < 0 || outer.Attrs().NetNsID != relayID {
		return nil, nil, fmt.Errorf("link %s leads to another namespace: %w", RelayLink, unix.ENODEV)
	}
	inner, err = k.relay.kernel.LinkByName(InnerLink)
	if err != nil {
		return nil, nil, fmt.Errorf("read link %s of the relay's namespace: %w", InnerLink, err)
	}
	return outer, inner, nil
}

// makeRelayLink replaces whatever is left of the pair. InnerLink needs a fixed ifindex, which can be asked for only for
// the first end of a new veth, so the request is made in the relay's namespace.
func (k *keeper) makeRelayLink() (outer, inner netlink.Link, err error) {
	if err := errors.Join(k.kernel.deleteVeth(RelayLink), k.relay.kernel.deleteVeth(InnerLink)); err != nil {
		return nil, nil, err
	}
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.Index, attrs.MTU, attrs.HardwareAddr = InnerLink, contract.RelayLinkIndex, relayMTU, innerMAC
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerHardwareAddr, veth.PeerNamespace = RelayLink, outerMAC, netlink.NsFd(k.node.fd())
	err = k.relay.kernel.LinkAdd(veth)
	if errors.Is(err, unix.EOPNOTSUPP) {
		return nil, nil, fmt.Errorf("add link %s: %w (the kernel needs CONFIG_VETH: run `modprobe veth`)", RelayLink, err)
	}
	if err != nil {
		return nil, nil, fmt.Errorf("add link %s: %w", RelayLink, err)
	}
	return k.findRelayLink()
}

// raise brings one end of the pair up: with its MTU, and with no address, ARP or multicast.
func (k *kernel) raise(end netlink.Link) (changed bool, err error) {
	const flags = unix.IFF_UP | unix.IFF_NOARP
	attrs := end.Attrs()
	if attrs.MTU == relayMTU && attrs.RawFlags&flags == flags {
		return false, nil
	}
	err = errors.Join(k.LinkSetMTU(end, relayMTU), k.LinkSetARPOff(end), k.LinkSetMulticastOff(end))
	if err == nil && KernelHasIPv6() {
		err = k.LinkSetIP6AddrGenMode(end, noAddressGeneration)
	}
	if err == nil {
		err = k.LinkSetUp(end)
	}
	if err != nil {
		return false, fmt.Errorf("set up link %s: %w", attrs.Name, err)
	}
	return true, nil
}

// deleteVeth removes a pair by the name of one end. It leaves a link of another kind alone.
func (k *kernel) deleteVeth(name string) error {
	end, err := k.LinkByName(name)
	if err == nil && end.Type() == "veth" {
		err = k.LinkDel(end)
	}
	if err != nil && !nlquery.IsGone(err) {
		return fmt.Errorf("delete link %s: %w", name, err)
	}
	return nil
}
