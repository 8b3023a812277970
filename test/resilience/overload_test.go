package resilience

import (
	"encoding/binary"
	"net/netip"
	"strings"
	"testing"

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
		header := append(append([]byte{0x45, 0, 0, 0, 0, 0, 0, 0, 64, byte(protocol), 0, 0}, from.AsSlice()...), to.Addr().AsSlice()...)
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
	daemon := s.Node1.Spawn(t, "prlimit", append([]string{"--nofile=1024", lab.Binary(t)}, s.Node1.SluiceArgs("--handoff=false")...)...)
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
				s.Node1.AwaitMetric(t, 1, "sluice_dropped_packets_total", "reason=table-full")
				if flows := len(s.Node1.Flows(t)); flows > 2048+1 {
					t.Errorf("the table has %d flows", flows)
				}
				s.client.Tally(t, lab.TCP, to, 50)
				s.client.Tally(t, lab.UDP, to, 50)
				lab.Expect(t, own, ownReply)
				lab.Expect(t, other, otherReply)
				expectQuietLog(t, daemon.Process)
			})
		}
	}
}

func TestOutOfSourcePorts(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	s.Apply(t, s.web.SetEndpoints(s.servers[1]))
	s.Node1.StartSluice(t, "--default-lane=direct", "--udp-idle-timeout=5s")
	to := s.web.NodePort(s.Node1.IPv4)
	lab.Must(t, s.Node1.SetSysctls("net.netfilter.nf_conntrack_udp_timeout=5", "net.netfilter.nf_conntrack_udp_timeout_stream=5"))
	// Privileged ports are masqueraded as privileged ports, of which there are few.
	refused := 0
	for port := uint16(100); port < 700 && refused == 0; port++ {
		conn, err := s.client.DialFrom(lab.UDP, netip.AddrPortFrom(s.client.IPv4, port), to, lab.Brief)
		lab.Must(t, err)
		defer conn.Close()
		if _, err := conn.Ask(); err != nil {
			refused = int(s.Node1.Metrics(t).Sum("sluice_dropped_packets_total", "reason=no-source-port"))
		}
	}
	if refused == 0 {
		t.Fatal("the ports did not run out")
	}
	s.client.Ask(t, lab.UDP, to)
	late, err := s.client.DialFrom(lab.UDP, netip.AddrPortFrom(s.client.IPv4, 900), to, lab.Brief)
	lab.Must(t, err)
	defer late.Close()
	lab.Eventually(t, "a port to come free", func() error {
		_, err := late.Ask()
		return err
	})
}

func TestAUDPFlowGoesDirectWhenTheRelayHasNoPort(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	s.Apply(t, s.web.SetEndpoints(s.Node1.Serve(t, 8080)))
	s.Node1.StartSluice(t)
	// The relay has 424 privileged ports for them, and the direct lane leaves each its own.
	for port := uint16(100); s.Node1.Metrics(t).Sum("sluice_diverted_flows_total") == 0; {
		for range 10 {
			if port++; port == 600 {
				t.Fatal("no flow went direct")
			}
			conn, err := s.client.DialFrom(lab.UDP, netip.AddrPortFrom(s.client.IPv4, port), s.web.ClusterIP(lab.IPv4), lab.Brief)
			lab.Must(t, err)
			t.Cleanup(func() { _ = conn.Close() })
			lab.Eventually(t, "an answer", func() error {
				_, err := conn.Ask()
				return err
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
	s.Node1.AwaitMetric(t, float64(len(forged)), "sluice_diverted_flows_total", "reason=reverse-path")
	s.client.Ask(t, lab.TCP, s.web.ClusterIP(lab.IPv4))
	if seen := s.servers[0].Datagrams() + s.servers[1].Datagrams(); seen > 0 {
		t.Errorf("the endpoints got %d forged datagrams", seen)
	}
}

func TestAPodsMarkSteersNothing(t *testing.T) {
	t.Parallel()
	s := newSite(t, lab.Options{})
	s.Node1.StartSluice(t)
	s.client.Nft(t, `table inet marks { chain output { type route hook output priority 0; meta mark set 0x1000; }; }`)
	s.Node1.Serve(t, 8080)
	if reply := s.client.Ask(t, lab.TCP, s.servers[1].Host.At(lab.IPv4, 8080)); reply.Server != "web-1" {
		t.Errorf("%s answered", reply.Server)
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
	s.Apply(t, inward.SetEndpoints(lab.Endpoint{Addresses: lab.Addresses{IPv4: lab.Loopback.IPv4}, Port: 10249}, lab.Endpoint{Addresses: lab.Addresses{IPv4: linkLocal}, Port: 10256}))
	daemon.AwaitLog(t, "neither loopback nor link-local")
	for service, want := range map[*lab.Service]lab.Outcome{loop: lab.Reset, inward: lab.Refused} {
		if _, err := s.client.Probe(lab.TCP, service.ClusterIP(lab.IPv4), lab.Patience); lab.OutcomeOf(err) != want {
			t.Errorf("%s: %v, want %s", service.Name, err, want)
		}
	}
}
