package hostcheck

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/internal/nlquery"
)

// Listener is a socket of the node that takes new flows.
type Listener struct {
	Protocol model.Protocol
	Addr     netip.AddrPort
}

// Holds reports whether the listener receives what is sent to the loopback address to.
func (l Listener) Holds(protocol model.Protocol, to netip.AddrPort) bool {
	addr := l.Addr.Addr()
	return l.Protocol == protocol && l.Addr.Port() == to.Port() &&
		(addr == to.Addr() || addr == model.FamilyOf(to.Addr()).Unspecified())
}

// LoopbackListeners returns the TCP listeners and unconnected UDP sockets that
// loopback traffic can reach. A dual-stack socket appears once for each family.
// The kernel leaves connections out, so their number does not matter.
func LoopbackListeners() ([]Listener, error) {
	listeners, err := allListeners()
	return slices.DeleteFunc(listeners,
		func(l Listener) bool { return !l.Addr.Addr().IsLoopback() && !l.Addr.Addr().IsUnspecified() }), err
}

// ListeningPorts returns the TCP ports that have a listener on any address.
func ListeningPorts() (map[uint16]bool, error) {
	listeners, err := allListeners()
	ports := map[uint16]bool{}
	for _, listener := range listeners {
		if listener.Protocol == model.TCP {
			ports[listener.Addr.Port()] = true
		}
	}
	return ports, err
}

func allListeners() ([]Listener, error) {
	var listeners []Listener
	for _, family := range model.Families() {
		for _, protocol := range [...]model.Protocol{model.TCP, model.UDP} {
			messages, err := nlquery.Dump(fmt.Sprintf("%s %s sockets", family, protocol), func() ([][]byte, error) {
				return listenerRequest(family, protocol).Execute(unix.NETLINK_SOCK_DIAG, nl.SOCK_DIAG_BY_FAMILY)
			})
			if errors.Is(err, unix.ENOENT) {
				return nil, fmt.Errorf("%w (the kernel needs CONFIG_INET_DIAG and CONFIG_INET_UDP_DIAG)", err)
			} else if err != nil {
				return nil, err
			}
			for _, message := range messages {
				listeners = append(listeners, listenersOf(protocol, message)...)
			}
		}
	}
	return listeners, nil
}

func listenerRequest(family model.Family, protocol model.Protocol) *nl.NetlinkRequest {
	const size = 56 // struct inet_diag_req_v2
	state := netlink.TCP_LISTEN
	if protocol == model.UDP {
		state = netlink.TCP_CLOSE
	}
	body := make([]byte, size)
	body[0], body[1] = byte(nlquery.AddressFamily(family)), byte(protocol)
	binary.NativeEndian.PutUint32(body[4:], 1<<state)
	request := nl.NewNetlinkRequest(nl.SOCK_DIAG_BY_FAMILY, unix.NLM_F_DUMP)
	request.AddRawData(body)
	return request
}

// listenersOf reads a struct inet_diag_msg and its attributes.
func listenersOf(protocol model.Protocol, message []byte) []Listener {
	const portAt, addrAt, size = 4, 8, 72
	if len(message) < size {
		return nil
	}
	port := binary.BigEndian.Uint16(message[portAt:])
	addr := netip.AddrFrom4([4]byte(message[addrAt:]))
	if message[0] == unix.AF_INET6 {
		addr = netip.AddrFrom16([16]byte(message[addrAt:])).Unmap()
	}
	listeners := []Listener{{protocol, netip.AddrPortFrom(addr, port)}}
	if addr == netip.IPv6Unspecified() {
		if only := attributes(message[size:]).find(netlink.INET_DIAG_SKV6ONLY); len(only) > 0 && only[0] == 0 {
			listeners = append(listeners, Listener{protocol, netip.AddrPortFrom(netip.IPv4Unspecified(), port)})
		}
	}
	return listeners
}
