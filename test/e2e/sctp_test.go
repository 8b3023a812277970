package e2e

import (
	"encoding/binary"
	"hash/crc32"
	"net"
	"net/netip"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice-proxy/sluice/test/lab"
)

func sctpService(t *testing.T, l *lab.Lab, server *lab.Pod) *lab.Service {
	service := l.Service("signalling", server.Endpoint(9000))
	service.Spec.Ports = []corev1.ServicePort{{Name: "sctp", Protocol: corev1.ProtocolSCTP, Port: lab.ServicePort}}
	l.Apply(t, service.WithNodePort())
	return service
}

// rawSCTP speaks just enough SCTP for a firewall, on a kernel that may have no such sockets.
type rawSCTP struct{ *net.IPConn }

func listenSCTP(t *testing.T, host *lab.Host, family lab.Family) (raw rawSCTP) {
	lab.Must(t, host.Do(func() (err error) {
		raw.IPConn, err = net.ListenIP(map[lab.Family]string{lab.IPv4: "ip4:132", lab.IPv6: "ip6:132"}[family],
			&net.IPAddr{IP: host.IP(family).AsSlice()})
		return err
	}))
	t.Cleanup(func() { _ = raw.Close() })
	// A kernel that does know SCTP would abort what it has no socket for.
	host.Nft(t, `table inet quiet { chain output { type filter hook output priority 0; sctp chunk abort exists drop; }; }`)
	return raw
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func (r rawSCTP) send(t *testing.T, fromPort uint16, to netip.AddrPort, tag uint32, chunk byte) {
	be := binary.BigEndian
	packet := append(be.AppendUint32(be.AppendUint16(be.AppendUint16(nil, fromPort), to.Port()), tag), 0, 0, 0, 0)
	packet = append(packet, chunk, 0, 0, 20, 0, 0, 0, 7, 0, 1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1)
	binary.LittleEndian.PutUint32(packet[8:], crc32.Checksum(packet, castagnoli))
	_, err := r.WriteToIP(packet, &net.IPAddr{IP: to.Addr().AsSlice()})
	lab.Must(t, err)
}

func (r rawSCTP) receive(t *testing.T) (from netip.AddrPort, toPort uint16) {
	lab.Must(t, r.SetDeadline(time.Now().Add(lab.Patience)))
	packet := make([]byte, 1500)
	n, sender, err := r.ReadFromIP(packet)
	lab.Must(t, err)
	crc := binary.LittleEndian.Uint32(packet[8:])
	clear(packet[8:12])
	if crc != crc32.Checksum(packet[:n], castagnoli) {
		t.Errorf("the CRC of % x is wrong", packet[:n])
	}
	addr, _ := netip.AddrFromSlice(sender.IP)
	return netip.AddrPortFrom(addr.Unmap(), binary.BigEndian.Uint16(packet)), binary.BigEndian.Uint16(packet[2:])
}

func TestSCTPPackets(t *testing.T) {
	t.Parallel()
	const initChunk, initAckChunk = 1, 2
	l := lab.New(t, lab.Options{NoOffloads: true})
	client, server := l.Node1.AddPod(t, "client"), l.Node2.AddPod(t, "server")
	service := sctpService(t, l, server)
	l.Node1.StartSluice(t)
	for _, family := range lab.Families {
		serving := listenSCTP(t, server.Host, family)
		for from, to := range map[*lab.Host]netip.AddrPort{client.Host: service.ClusterIP(family),
			l.Outside: service.NodePort(l.Node1.IP(family))} {
			asking := listenSCTP(t, from, family)
			asking.send(t, 40000, to, 0, initChunk)
			source, port := serving.receive(t)
			if masqueraded := l.Node1.Owns(source.Addr()); port != 9000 || masqueraded != (from == l.Outside) {
				t.Errorf("the server saw %s from %s, on port %d", from.Name(), source, port)
			}
			serving.send(t, port, source, 7, initAckChunk)
			if answerer, port := asking.receive(t); answerer != to || port != 40000 {
				t.Errorf("%s was answered by %s, on port %d", from.Name(), answerer, port)
			}
		}
	}
	l.Node1.AwaitMetric(t, 1, "sluice_services", "lane=direct", "reason=protocol")
}
