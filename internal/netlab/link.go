package netlab

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// VXLANOverhead is what VXLAN over IPv4 takes from the MTU.
const VXLANOverhead = 50

const (
	vxlanPort    = 4789
	minIPv6MTU   = 1280
	readyTimeout = 30 * time.Second
)

// End describes one end of a veth pair.
type End struct {
	In   *Namespace
	Name string
	// Bridge, if set, is the bridge that the end joins, in hairpin mode.
	Bridge    string
	Addresses []netip.Prefix
}

// Connect joins two namespaces with a veth pair, and returns when it can carry
// packets. An MTU of 0 means 1500.
func Connect(a, b End, mtu int) error {
	veth := netlink.NewVeth(linkAttrs(a.Name, mtu))
	veth.PeerName, veth.PeerNamespace = b.Name, netlink.NsFd(b.In.FD())
	if err := a.In.add(veth); err != nil {
		return err
	}
	for _, end := range []End{a, b} {
		if err := end.configure(); err != nil {
			return err
		}
	}
	return errors.Join(a.In.awaitReady(a.Name), b.In.awaitReady(b.Name))
}

func (e End) configure() error {
	if e.Bridge != "" {
		if err := e.In.JoinBridge(e.Name, e.Bridge); err != nil {
			return err
		}
	}
	return e.In.raise(e.Name, e.Addresses)
}

// AddBridge makes a bridge. Its MAC stays the same as ports come and go.
func (ns *Namespace) AddBridge(name string, mtu int, addresses ...netip.Prefix) error {
	// With multicast snooping, the bridge would drop neighbour solicitations until each port had sent an MLD report.
	bridge := &netlink.Bridge{LinkAttrs: linkAttrs(name, mtu), MulticastSnooping: new(false)}
	bridge.HardwareAddr = randomMAC()
	if err := ns.add(bridge); err != nil {
		return err
	}
	return ns.raise(name, addresses)
}

// JoinBridge makes a link a port of a bridge, in hairpin mode.
func (ns *Namespace) JoinBridge(name, bridge string) error {
	master, err := ns.Link(bridge)
	if err != nil {
		return err
	}
	return ns.change(name, "join "+bridge+" with", func(link netlink.Link) error {
		if err := ns.netlink.LinkSetMaster(link, master); err != nil {
			return err
		}
		return ns.netlink.LinkSetHairpin(link, true)
	})
}

// AddVXLAN makes a VXLAN link that sends from local. It learns nothing: name
// its peers with AddVXLANPeer.
func (ns *Namespace) AddVXLAN(name string, id int, local netip.Addr, mtu int, addresses ...netip.Prefix) error {
	vxlan := &netlink.Vxlan{LinkAttrs: linkAttrs(name, mtu), VxlanId: id, SrcAddr: local.AsSlice(), Port: vxlanPort}
	if err := ns.add(vxlan); err != nil {
		return err
	}
	return ns.raise(name, addresses)
}

// AddVXLANPeer sends the frames for mac to the tunnel end at remote.
func (ns *Namespace) AddVXLANPeer(name string, mac net.HardwareAddr, remote netip.Addr) error {
	return ns.change(name, "add peer "+remote.String()+" to", func(link netlink.Link) error {
		return ns.netlink.NeighSet(&netlink.Neigh{
			LinkIndex: link.Attrs().Index, Family: unix.AF_BRIDGE, Flags: netlink.NTF_SELF,
			State: netlink.NUD_PERMANENT, IP: remote.AsSlice(), HardwareAddr: mac,
		})
	})
}

// Link looks a link up by name.
func (ns *Namespace) Link(name string) (netlink.Link, error) {
	link, err := ns.netlink.LinkByName(name)
	if err != nil {
		return nil, fmt.Errorf("find link %s in %s: %w", name, ns.name, err)
	}
	return link, nil
}

// DeleteLink removes a link, and the other end of a veth with it.
func (ns *Namespace) DeleteLink(name string) error {
	return ns.change(name, "delete", ns.netlink.LinkDel)
}

// SetUp brings a link up or down.
func (ns *Namespace) SetUp(name string, up bool) error {
	if up {
		return ns.change(name, "bring up", ns.netlink.LinkSetUp)
	}
	return ns.change(name, "bring down", ns.netlink.LinkSetDown)
}

// SetMTU changes a link's MTU.
func (ns *Namespace) SetMTU(name string, mtu int) error {
	return ns.change(name, "set the MTU of", func(link netlink.Link) error { return ns.netlink.LinkSetMTU(link, mtu) })
}

func (ns *Namespace) add(link netlink.Link) error {
	if err := ns.netlink.LinkAdd(link); err != nil {
		return fmt.Errorf("add %s %s in %s: %w", link.Type(), link.Attrs().Name, ns.name, err)
	}
	return nil
}

func (ns *Namespace) raise(name string, addresses []netip.Prefix) error {
	if err := ns.SetUp(name, true); err != nil {
		return err
	}
	return ns.AddAddresses(name, addresses...)
}

func (ns *Namespace) change(name, verb string, apply func(netlink.Link) error) error {
	link, err := ns.Link(name)
	if err != nil {
		return err
	}
	if err := apply(link); err != nil {
		return fmt.Errorf("%s link %s in %s: %w", verb, name, ns.name, err)
	}
	return nil
}

// awaitReady waits for the kernel to notice a link's carrier, and its bridge's.
// Packets sent before that are lost, which costs their sender a second.
func (ns *Namespace) awaitReady(name string) error {
	return ns.change(name, "wait for", func(link netlink.Link) error {
		for _, index := range []int{link.Attrs().Index, link.Attrs().MasterIndex} {
			for deadline := time.Now().Add(readyTimeout); index != 0 && !ns.ready(index); time.Sleep(time.Millisecond) {
				if time.Now().After(deadline) {
					return fmt.Errorf("not ready after %v", readyTimeout)
				}
			}
		}
		return nil
	})
}

// ready reports whether a link can carry packets. It waits for a usable IPv6 link-local address, since that is the last
// thing the kernel sets up.
func (ns *Namespace) ready(index int) bool {
	link, err := ns.netlink.LinkByIndex(index)
	if err != nil || link.Attrs().OperState != netlink.OperUp {
		return false
	}
	if link.Attrs().MTU < minIPv6MTU {
		return true
	}
	addresses, _ := ns.netlink.AddrList(link, netlink.FAMILY_V6)
	linkLocal := false
	for _, address := range addresses {
		if address.Flags&unix.IFA_F_TENTATIVE != 0 {
			return false
		}
		linkLocal = linkLocal || address.IP.IsLinkLocalUnicast()
	}
	return linkLocal
}

func linkAttrs(name string, mtu int) netlink.LinkAttrs {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU = name, mtu
	return attrs
}

func randomMAC() net.HardwareAddr {
	mac := net.HardwareAddr{0x02, 0, 0, 0, 0, 0} // unicast, locally administered
	_, _ = rand.Read(mac[1:])
	return mac
}
