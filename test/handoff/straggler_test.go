package handoff

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/checksum"
	"github.com/sluice-proxy/sluice/test/lab"
)

const defaultMark = 0x1000

// deliverPastTheHook gives the node's stack an ACK as if eBPF had steered it to the relay.
func deliverPastTheHook(t *testing.T, node *lab.Node, from, to netip.AddrPort) {
	t.Helper()
	be := binary.BigEndian
	tcp := append(be.AppendUint16(be.AppendUint16(nil, from.Port()), to.Port()), 0, 0, 0, 1, 0, 0, 0, 1, 0x50, 0x10, 1, 0, 0, 0, 0, 0)
	be.PutUint16(tcp[16:], checksum.Transport(unix.IPPROTO_TCP, from.Addr(), to.Addr(), tcp))
	domain, ip := unix.AF_INET6, []byte{0x60, 0, 0, 0, 0, byte(len(tcp)), unix.IPPROTO_TCP, 64}
	var address unix.Sockaddr = &unix.SockaddrInet6{Addr: to.Addr().As16()}
	if to.Addr().Is4() {
		domain, ip = unix.AF_INET, []byte{0x45, 0, 0, 0, 0, 0, 0x40, 0, 64, unix.IPPROTO_TCP, 0, 0}
		address = &unix.SockaddrInet4{Addr: to.Addr().As4()}
	}
	lab.Must(t, node.Do(func() error {
		fd, err := unix.Socket(domain, unix.SOCK_RAW, unix.IPPROTO_RAW)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		lab.Must(t, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MARK, defaultMark))
		return unix.Sendto(fd, slices.Concat(ip, from.Addr().AsSlice(), to.Addr().AsSlice(), tcp), 0, address)
	}))
}

// countResets returns a check of how many resets have passed one of the host's netfilter hooks.
func countResets(t *testing.T, host *lab.Host, hook string) func(want int) error {
	host.Nft(t, "table inet resets { chain count { type filter hook "+hook+" priority 0; tcp flags rst counter; }; }")
	return func(want int) error {
		if rules := host.Exec(t, "nft", "list", "table", "inet", "resets"); !strings.Contains(rules, fmt.Sprintf("packets %d ", want)) {
			return fmt.Errorf("%s should have counted %d resets on %s:\n%s", host.Name(), want, hook, rules)
		}
		return nil
	}
}

// A segment can be on its way to the relay's socket as that closes. The kernel then answers it with a reset.
func TestAStragglerToAClosedSocketResetsNoPeer(t *testing.T) {
	p := newEchoPair(t)
	sent, received := countResets(t, p.Node1.Host, "output"), countResets(t, p.client.Host, "input")
	for i, family := range lab.Families {
		frontend := p.service.NodePort(p.Node1.IP(family))
		conn, reply := p.Node1.OpenInKernel(t, p.client.Host, lab.TCP, frontend)
		p.Node1.AwaitMetric(t, float64(i+1), "sluice_handoffs_total")
		deliverPastTheHook(t, p.Node1, conn.Source(), frontend)
		lab.Eventually(t, "the kernel's answer", func() error { return sent(i + 1) })
		lab.Expect(t, conn, reply)
		lab.Must(t, received(0))
	}
}
