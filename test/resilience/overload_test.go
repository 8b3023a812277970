package resilience

import (
	"encoding/binary"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/checksum"
	"github.com/sluice-proxy/sluice/internal/netlab"
	"github.com/sluice-proxy/sluice/test/lab"
)

// spray sends the first packets of many flows, and never another. The source need not be the host's.
func spray(t *testing.T, host *lab.Host, protocol int, from netip.Addr, to netip.AddrPort, flows int) {
	t.Helper()
	lab.Must(t, host.Do(func() error {
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_RAW, unix.IPPROTO_RAW)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		header := append(append([]byte{0x45, 0, 0, 0, 0, 0, 0, 0, 64, byte(protocol), 0, 0}, from.AsSlice()...),
			to.Addr().AsSlice()...)
		for i := range flows {
			body, sumAt := []byte{0, 0, 0, 0, 0, 8, 0, 0}, 6
			if protocol == unix.IPPROTO_TCP {
				body, sumAt = []byte{12: 0x50, 13: 0x02, 14: 0xff, 19: 0}, 16
			}
			binary.BigEndian.PutUint32(body, uint32(2000+i)<<16|uint32(to.Port()))
			binary.BigEndian.PutUint16(body[sumAt:], checksum.Transport(uint8(protocol), from, to.Addr(), body))
			if err := unix.Sendto(fd, append(header, body...), 0, &unix.SockaddrInet4{Addr: to.Addr().As4()}); err != nil {
				return err
			}
		}
		return nil
	}))
}

func expectQuietLog(t *testing.T, daemon *lab.Process) {
	t.Helper()
	if lines := strings.Count(daemon.Log(), "\n"); lines > 50 {
		t.Errorf("the daemon logged %d lines", lines)
	}
}

func TestAtTheDescriptorLimitNewFlowsGoDirect(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	daemon := s.Node1.Spawn(t, "prlimit",
		append([]string{"--nofile=1024", lab.Binary(t)}, s.Node1.SluiceArgs("--handoff=false")...)...)
	daemon.AwaitLog(t, "msg=serving")
	flows := map[*lab.Conn]lab.Reply{}
	for range 1000 {
		conn, reply := s.client.Open(t, lab.TCP, s.web.ClusterIP(lab.IPv4))
		flows[conn] = reply
	}
	s.Node1.AwaitMetric(t, 500, "sluice_diverted_flows_total", "reason=relay-closed")
	for conn, reply := range flows {
		lab.Expect(t, conn, reply)
		lab.Must(t, conn.Close())
	}
	s.Node1.AwaitMetric(t, 1, "sluice_relay_open")
	s.Node1.Ask(t, lab.TCP, s.web.NodePort(lab.Loopback.IPv4))
	expectQuietLog(t, daemon)
}

func TestOneClientCannotTakeTheWholeTable(t *testing.T) {
	t.Parallel()
	for _, lane := range []string{"relay", "direct"} {
		for name, protocol := range map[string]int{"syn": unix.IPPROTO_TCP, "udp": unix.IPPROTO_UDP} {
			t.Run(lane+"/"+name, func(t *testing.T) {
				t.Parallel()
				s := newSite(t, lab.Options{})
				flooder := s.Node1.AddPod(t, "flooder")
				daemon := s.Node1.StartSluice(t, "--max-flows=4096", "--default-lane="+lane)
				to := s.web.ClusterIP(lab.IPv4)
				own, ownReply := flooder.Open(t, lab.TCP, to)
				other, otherReply := s.client.Open(t, lab.UDP, to)
				flooder.Nft(t, `table ip deaf { chain input { type filter hook input priority 0; th dport 2000-32000 drop; }; }`)

				spray(t, flooder.Host, protocol, flooder.IPv4, to, 30_000)
				s.Node1.AwaitMetric(t, 1, "sluice_diverted_flows_total", "reason=table-full")
				if flows := len(s.Node1.Flows(t)); flows > 2048+1 {
					t.Errorf("the table has %d flows", flows)
				}
				s.client.Tally(t, lab.TCP, to, 50)
				s.client.Tally(t, lab.UDP, to, 50)
				lab.Expect(t, own, ownReply)
				// A flow without a record is served all the same.
				flooder.Tally(t, lab.TCP, to, 10)
				lab.Expect(t, other, otherReply)
				expectQuietLog(t, daemon.Process)
			})
		}
	}
}

func TestTheRelayNeverSpeaksWithAForgedAddress(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	forger := s.Node1.AddPod(t, "forger")
	lab.Must(t, s.Node1.SetSysctls("net.ipv4.conf.all.rp_filter=1"))
	s.Node1.StartSluice(t)
	forged := []netip.Addr{s.client.IPv4, s.Outside.IPv4, s.Node1.IPv4}
	for _, source := range forged {
		spray(t, forger.Host, unix.IPPROTO_UDP, source, s.web.ClusterIP(lab.IPv4), 1)
	}
	s.Node1.AwaitMetric(t, float64(len(forged)), "sluice_relay_flows_total", "protocol=UDP")
	s.client.Ask(t, lab.TCP, s.web.ClusterIP(lab.IPv4))
	if seen := s.servers[0].Datagrams() + s.servers[1].Datagrams(); seen > 0 {
		t.Errorf("the endpoints got %d forged datagrams", seen)
	}
}

func TestTheRelayConnectsOnlyToEndpoints(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	linkLocal := netip.MustParseAddr("169.254.77.1")
	lab.Must(t, s.Node1.AddAddresses("lo", netlab.Only(linkLocal)))
	loop := s.Service("loop")
	loop.SetEndpoints(lab.Endpoint{Addresses: lab.Addresses{IPv4: loop.ClusterIP(lab.IPv4).Addr()}, Port: lab.ServicePort})
	inward := s.Service("inward")
	s.Apply(t, loop, inward)
	daemon := s.Node1.StartSluice(t)
	s.Apply(t, inward.SetEndpoints(lab.Endpoint{Addresses: lab.Addresses{IPv4: lab.Loopback.IPv4}, Port: 10249},
		lab.Endpoint{Addresses: lab.Addresses{IPv4: linkLocal}, Port: 10256}))
	daemon.AwaitLog(t, "neither loopback nor link-local")
	for service, want := range map[*lab.Service]lab.Outcome{loop: lab.Dropped, inward: lab.Refused} {
		if _, err := s.client.Probe(lab.TCP, service.ClusterIP(lab.IPv4), 2*time.Second); lab.OutcomeOf(err) != want {
			t.Errorf("%s: %v, want %s", service.Name, err, want)
		}
	}
}
