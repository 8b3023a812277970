package hostnet

import (
	"math"
	"net"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	// loopbackIndex is that of lo, in every namespace.
	loopbackIndex = 1
	maxLinkIndex  = math.MaxInt32
)

// device is a link, with what is known of its tc hooks.
type device struct {
	*netlink.LinkAttrs
	kind  string
	hooks [2]occupancy // by direction
}

func newDevice(link netlink.Link) *device {
	return &device{LinkAttrs: link.Attrs(), kind: link.Type()}
}

func (d *device) isRelay() bool { return d.Name == RelayLink }

func (d *device) isLoopback() bool { return d.Index == loopbackIndex }

func (d *device) isEthernet() bool { return d.EncapType == "ether" }

// isBare reports whether tc sees the device's packets begin at their IP header.
func (d *device) isBare() bool {
	switch d.EncapType {
	case "none", "void", "ipip", "tunnel6", "sit", "gre", "ppp", "unknown519", "unknown823": // ARPHRD_RAWIP, ARPHRD_IP6GRE
		return true
	}
	return false
}

// hasRemotePeer reports whether d is a veth whose other end is in another namespace.
func (d *device) hasRemotePeer() bool { return d.kind == "veth" && d.NetNsID >= 0 }

// mayLeadToPod reports whether d is of a kind that container runtimes give to pods.
func (d *device) mayLeadToPod() bool {
	return d.kind == "veth" || d.kind == "netkit" || d.kind == "tuntap" && d.isEthernet()
}

// carriesRoutes reports whether a route out of d would work, and would outlive the daemon.
func (d *device) carriesRoutes() bool {
	return d != nil && d.Flags&net.FlagUp != 0 && !d.isLoopback() && !d.isRelay() && !d.isFormat1()
}

// serves reports whether d gets the Ingress and Egress programs. The aim is that
// each packet meets each of them once.
func (v *inventory) serves(d *device) bool {
	switch {
	case d.isLoopback():
		return true
	case d.isRelay(), d.isFormat1(), !d.isEthernet() && !d.isBare():
		return false
	case d.kind == "bridge", d.kind == "vrf": // their packets also cross a member link, which has the programs
		return false
	case d.kind == "ifb": // it only shapes packets that other links redirect to it
		return false
	case d.kind == "veth" && !d.hasRemotePeer() && d.Flags&net.FlagUp == 0:
		// This looks like a new pair whose one end a CNI will move into a pod. Attached programs would move with it.
		return false
	}
	master := v.devices[d.MasterIndex]
	return d.RawFlags&unix.IFF_SLAVE == 0 && (master == nil || master.kind != "team")
}

// bridgeOf returns the bridge that d is a port of, or nil.
func (v *inventory) bridgeOf(d *device) *device {
	if master := v.devices[d.MasterIndex]; master != nil && master.kind == "bridge" {
		return master
	}
	return nil
}
