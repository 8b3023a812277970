package hostnet

import (
	"fmt"
	"net"
	"net/netip"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
)

// linkOf makes a device that is up, has Ethernet headers and no peer in another namespace.
func linkOf(index int, kind string, edits ...func(*netlink.LinkAttrs)) *device {
	attrs := &netlink.LinkAttrs{Index: index, Name: kind, EncapType: "ether", Flags: net.FlagUp, NetNsID: -1}
	for _, edit := range edits {
		edit(attrs)
	}
	return &device{LinkAttrs: attrs, kind: kind}
}

func down(a *netlink.LinkAttrs) { a.Flags = 0 }

func TestWhichLinksGetThePrograms(t *testing.T) {
	const bridge, team, other = 2, 3, 4
	v := inventory{devices: map[int]*device{bridge: linkOf(bridge, "bridge"), team: linkOf(team, "team")}}
	for name, c := range map[string]struct {
		*device
		want bool
	}{
		"loopback":                    {linkOf(loopbackIndex, "device"), true},
		"a bridge":                    {v.devices[bridge], false},
		"a bridge's port":             {linkOf(other, "veth", func(a *netlink.LinkAttrs) { a.MasterIndex = bridge }), true},
		"a team's port":               {linkOf(other, "device", func(a *netlink.LinkAttrs) { a.MasterIndex = team }), false},
		"a bond's port":               {linkOf(other, "device", func(a *netlink.LinkAttrs) { a.RawFlags = unix.IFF_SLAVE }), false},
		"WireGuard":                   {linkOf(other, "wireguard", func(a *netlink.LinkAttrs) { a.EncapType = "none" }), true},
		"InfiniBand":                  {linkOf(other, "ipoib", func(a *netlink.LinkAttrs) { a.EncapType = "infiniband" }), false},
		"the shaper's link":           {linkOf(other, "ifb"), false},
		"the relay's link":            {linkOf(other, "veth", func(a *netlink.LinkAttrs) { a.Name = RelayLink }), false},
		"a veth that a CNI is making": {linkOf(other, "veth", down), false},
		"the same, once in its pod":   {linkOf(other, "veth", down, func(a *netlink.LinkAttrs) { a.NetNsID = 0 }), true},
	} {
		if got := v.serves(c.device); got != c.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

func TestWhichAddressTheNodesClientsSendFrom(t *testing.T) {
	const dummy, uplink, dead = 2, 3, 4
	devices := map[int]*device{
		dummy: linkOf(dummy, "dummy"), uplink: linkOf(uplink, "device"), dead: linkOf(dead, "device", down),
	}
	on := func(link int, text string) address {
		return address{addr: netip.MustParseAddr(text), link: link, source: true}
	}
	for name, c := range map[string]struct {
		addresses []address
		want      string
	}{
		"an uplink's beats a dummy's":          {[]address{on(dummy, "10.0.0.1"), on(uplink, "10.0.0.2")}, "10.0.0.2 by 3"},
		"the Node's beats both":                {[]address{on(uplink, "10.0.0.2"), on(dummy, "10.0.0.9")}, "10.0.0.9 by 2"},
		"a link that is down carries no route": {[]address{on(dead, "10.0.0.3")}, "10.0.0.3 by 2"},
		"link-local and IPv6 addresses fail it": {
			[]address{on(uplink, "169.254.0.1"), on(uplink, "fd00::1")}, "invalid IP by 0",
		},
	} {
		v := inventory{devices: devices, addresses: c.addresses}
		way, _ := v.clientRoute(model.IPv4, []netip.Addr{netip.MustParseAddr("10.0.0.9")})
		if got := fmt.Sprint(way.source, " by ", way.link); got != c.want {
			t.Errorf("%s: got %s", name, got)
		}
	}
}
