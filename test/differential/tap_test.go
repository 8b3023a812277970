package differential

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/test/lab"
)

// A tap captures what arrives at the far end of one of the node's links. On the node itself it would miss the packets
// that eBPF hands straight to a peer.
type tap struct {
	// link is the node's name for the link.
	link string
	fd   int
}

// tapBuffer holds all the packets of a rule set, so that nothing has to read while the probes run.
const tapBuffer = 64 << 20

func newTap(t *testing.T, link string, peer *lab.Host, peerLink string) tap {
	device, err := peer.Link(peerLink)
	lab.Must(t, err)
	var fd int
	lab.Must(t, peer.Do(func() (err error) {
		fd, err = unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		return err
	}))
	t.Cleanup(func() { _ = unix.Close(fd) })
	lab.Must(t, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, tapBuffer))
	lab.Must(t, unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_IGNORE_OUTGOING, 1))
	everything := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
	lab.Must(t, unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: everything, Ifindex: device.Attrs().Index}))
	return tap{link, fd}
}

// drain returns the tuples of the packets that have arrived since the last call.
func (t tap) drain() (map[tuple]bool, error) {
	seen := map[tuple]bool{}
	packet := make([]byte, 128)
	for {
		n, from, err := unix.Recvfrom(t.fd, packet, 0)
		if errors.Is(err, unix.EAGAIN) {
			return seen, nil
		}
		if err != nil {
			return nil, fmt.Errorf("read the tap on %s: %w", t.link, err)
		}
		// A bridge floods frames to ports that they are not meant for.
		if link, ok := from.(*unix.SockaddrLinklayer); !ok || link.Pkttype != unix.PACKET_HOST {
			continue
		}
		if flow, ok := parsePacket(packet[:n]); ok {
			seen[flow] = true
		}
	}
}

// parsePacket takes TCP and UDP without IP options. It leaves out resets, which carry no request.
func parsePacket(packet []byte) (flow tuple, ok bool) {
	const tcpFlags, reset = 13, 0x04
	var source, destination netip.Addr
	var transport []byte
	switch {
	case len(packet) >= 28 && packet[0] == 0x45:
		flow.protocol, transport = packet[9], packet[20:]
		source, destination = netip.AddrFrom4([4]byte(packet[12:])), netip.AddrFrom4([4]byte(packet[16:]))
	case len(packet) >= 48 && packet[0]>>4 == 6:
		flow.protocol, transport = packet[6], packet[40:]
		source, destination = netip.AddrFrom16([16]byte(packet[8:])), netip.AddrFrom16([16]byte(packet[24:]))
	default:
		return flow, false
	}
	flow.source = netip.AddrPortFrom(source, binary.BigEndian.Uint16(transport))
	flow.destination = netip.AddrPortFrom(destination, binary.BigEndian.Uint16(transport[2:]))
	if flow.protocol == unix.IPPROTO_TCP {
		return flow, len(transport) > tcpFlags && transport[tcpFlags]&reset == 0
	}
	return flow, flow.protocol == unix.IPPROTO_UDP
}
