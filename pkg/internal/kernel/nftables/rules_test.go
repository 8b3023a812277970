package nftables

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/internal/netlab"
)

func classID(priority uint32) string { return fmt.Sprintf("%x:%x", priority>>16, priority&0xffff) }

func TestArrivalsAreTreatedAsTheirTagSays(t *testing.T) {
	eachFamily(t, func(r *rig) {
		for priority, want := range map[uint32]string{
			EndpointTag | peerEndpoint: "peer", EndpointTag | remoteEndpoint: "remote",
			EndpointTag | 99: "silence", Drop: "silence", Refuse: "refused",
		} {
			r.tagArrivals(priority)
			r.expect(r.outside, r.clusterIP, 0, want)
			r.expect(r.pod, r.clusterIP, 0, want)
		}
	})
}

func TestArrivalsWithoutATag(t *testing.T) {
	eachFamily(t, func(r *rig) {
		r.expect(r.pod, r.clusterIP, 0, "remote")
		r.expect(r.pod, netip.AddrPortFrom(r.clusterIP.Addr(), 81), 0, "refused")
		r.expect(r.pod, r.balancer, 0, "silence")
		r.expect(r.pod, r.at(remoteNet, 2, 8080), 0, "remote")
		r.serve(r.node, "node", r.nodePort)
		r.expect(r.outside, r.nodePort, 0, "node")
	})
}

func TestForgottenConnectionToALoadBalancerIsReset(t *testing.T) {
	eachFamily(t, func(r *rig) {
		r.tagArrivals(EndpointTag | remoteEndpoint)
		conn, err := r.dial(r.pod, "tcp", r.balancer, 0, patience)
		must(r, err)
		_, err = conn.Ask()
		must(r, err)
		r.tagArrivals(0)
		must(r, r.node.Do(flushConntrack))
		if _, err := conn.Ask(); !errors.Is(err, unix.ECONNRESET) {
			r.Errorf("got %v, want a reset", err)
		}
	})
}

func TestTheNodesOwnClients(t *testing.T) {
	eachFamily(t, func(r *rig) {
		r.expect(r.node, r.clusterIP, 0, "remote")
		r.expect(r.node, r.clusterIP, EndpointTag|peerEndpoint, "peer")
		r.expect(r.node, r.clusterIP, EndpointTag|99, "silence")
		r.expect(r.node, netip.AddrPortFrom(r.clusterIP.Addr(), 81), 0, "refused")
		for _, frontend := range []netip.AddrPort{r.balancer, r.nodePort} {
			r.expect(r.node, frontend, 0, "remote masqueraded")
			r.expect(r.node, frontend, EndpointTag|peerEndpoint, "peer masqueraded")
		}
		r.expect(r.node, r.at(podNet, 1, r.nodePort.Port()), 0, "refused")
		for _, inherited := range []uint32{EndpointTag | peerEndpoint, Refuse, Drop} {
			r.expect(r.node, r.at(remoteNet, 2, 8080), inherited, "remote")
		}

		r.table.SetPool(r.pool, nil, true)
		must(r, r.table.Commit())
		r.expect(r.node, r.clusterIP, 0, "refused")

		r.serve(r.node, "node", r.nodePort)
		r.table.SetPool(r.pool, nil, false)
		must(r, r.table.Commit())
		r.expect(r.node, r.clusterIP, 0, "silence")
		r.expect(r.node, r.nodePort, 0, "node")

		r.setFrontends(Frontend{})
		r.expect(r.node, r.nodePort, 0, "node")
		r.expect(r.node, r.nodePort, EndpointTag|peerEndpoint, "peer masqueraded")
	})
}

// send makes a new flow of any protocol that starts with two ports, by one packet from a raw socket.
func (r *rig) send(from *netlab.Namespace, protocol model.Protocol, to netip.AddrPort, packet []byte) {
	network := fmt.Sprintf("ip%d:%d", r.family, protocol)
	conn, err := from.DialContext(r.Context(), network, to.Addr().String())
	must(r, err)
	defer conn.Close()
	binary.BigEndian.PutUint16(packet[2:], to.Port())
	_, err = conn.Write(packet)
	must(r, err)
}

func TestSCTP(t *testing.T) {
	eachFamily(t, func(r *rig) {
		var listener net.PacketConn
		must(r, r.remote.Do(func() (err error) {
			listener, err = net.ListenPacket(fmt.Sprintf("ip%d:%d", r.family, model.SCTP), "")
			return err
		}))
		defer listener.Close()
		must(r, r.node.SetSysctls("net.netfilter.nf_conntrack_checksum=0"))
		for i, from := range []*netlab.Namespace{r.node, r.pod} {
			// The common header is followed by an INIT chunk of 20 bytes, with a tag.
			r.send(from, model.SCTP, r.clusterIP, []byte{0: 1, 1: byte(i), 12: 1, 15: 20, 19: 1, 31: 0})
			packet := make([]byte, 128)
			must(r, listener.SetReadDeadline(time.Now().Add(patience)))
			_, _, err := listener.ReadFrom(packet)
			must(r, err)
			if port := binary.BigEndian.Uint16(packet[2:]); port != 8080 {
				r.Errorf("from %s: arrived at port %d, want 8080", from.Name(), port)
			}
		}
	})
}

func TestPriorityOnLeavingTheNode(t *testing.T) {
	eachFamily(t, func(r *rig) {
		nft(r, r.node, `table inet seen { set priorities { typeof meta priority; flags dynamic; }; chain out {
			type filter hook postrouting priority 300
			ct state new th dport { 80, 8080 } add @priorities { meta priority }; }; }`)
		check := func(want string) {
			r.Helper()
			got := nft(r, r.node, "list set inet seen priorities")
			if !strings.Contains(got, "elements = { "+want+" }") {
				r.Errorf("want only %s in\n%s", want, got)
			}
			nft(r, r.node, "flush set inet seen priorities")
		}
		r.expect(r.node, r.clusterIP, 0x10005, "remote")
		check(classID(EndpointTag | remoteEndpoint))
		r.expect(r.node, r.at(remoteNet, 2, 8080), 0x10005, "remote")
		check("1:5")
		r.table.DeletePool(r.pool)
		must(r, r.table.Commit())
		r.expect(r.node, r.clusterIP, 0, "silence")
		check("none")
	})
}

func TestMasqueradeForClusterIPs(t *testing.T) {
	eachFamily(t, func(r *rig) {
		const kept, hidden = "", " masqueraded"
		otherFamily := netip.MustParsePrefix("10.0.1.0/24")
		if r.family == model.IPv4 {
			otherFamily = netip.MustParsePrefix("fd00::/64")
		}
		for _, c := range []struct {
			node        Node
			pod, others string
		}{
			{Node{}, kept, kept},
			{Node{MasqueradeAll: true}, hidden, hidden},
			{Node{Pods: model.PodDetector{Ranges: append(r.subnet(77, 0), r.subnet(podNet, 0)...)}}, kept, hidden},
			{Node{Pods: model.PodDetector{Ranges: []netip.Prefix{otherFamily}}}, kept, kept},
			{Node{Pods: model.PodDetector{Bridge: "cni0"}}, kept, hidden},
			{Node{Pods: model.PodDetector{Bridge: "cni"}}, hidden, hidden},
			{Node{Pods: model.PodDetector{InterfacePrefix: "cni"}}, kept, hidden},
		} {
			r.Logf("with %+v", c.node)
			r.setNode(c.node)
			for number, server := range map[uint32]string{peerEndpoint: "peer", remoteEndpoint: "remote"} {
				r.table.SetPool(r.pool, []uint32{number}, false)
				must(r, r.table.Commit())
				r.expect(r.pod, r.clusterIP, 0, server+c.pod)
				r.expect(r.outside, r.clusterIP, 0, server+c.others)
				r.expect(r.node, r.clusterIP, 0, server+c.others)
			}
			r.table.SetPool(r.pool, []uint32{podEndpoint}, false)
			must(r, r.table.Commit())
			r.expect(r.pod, r.clusterIP, 0, "pod masqueraded")
		}
	})
}

func TestMasqueradeForExternalFrontends(t *testing.T) {
	eachFamily(t, func(r *rig) {
		r.tagArrivals(EndpointTag | peerEndpoint)
		for local, want := range map[bool]string{false: "peer masqueraded", true: "peer"} {
			r.setFrontends(Frontend{ExternalLocal: local, Pool: r.pool})
			for _, frontend := range []netip.AddrPort{r.balancer, r.nodePort} {
				r.expect(r.outside, frontend, 0, want)
				r.expect(r.pod, frontend, 0, want)
				r.expect(r.peer, frontend, 0, "peer masqueraded")
				r.expect(r.node, frontend, 0, "remote masqueraded")
			}
		}
	})
}

func TestBesideIptables(t *testing.T) {
	for _, backend := range []string{"legacy", "nft"} {
		t.Run(backend, func(t *testing.T) {
			eachFamily(t, func(r *rig) {
				tool := map[model.Family]string{model.IPv4: "iptables-", model.IPv6: "ip6tables-"}[r.family] + backend
				r.setNode(Node{MasqueradeAll: true})
				must(r, r.table.Commit())
				for _, protocol := range []string{"tcp", "udp"} {
					run(r, r.node, "", tool, "-w", "-t", "nat", "-A", "PREROUTING", "-p", protocol,
						"-j", "DNAT", "--to-destination", r.at(podNet, 3, 8080).String())
				}
				r.expect(r.outside, r.clusterIP, 0, "remote masqueraded")
				r.expect(r.outside, r.at(outsideNet, 1, 9000), 0, "peer")
				r.expect(r.outside, r.at(podNet, 1, r.nodePort.Port()), 0, "peer")

				// The firewall's reset passes the nat chains as the reply of a translated flow.
				run(r, r.node, "", tool, "-w", "-A", "FORWARD", "-p", "tcp",
					"-j", "REJECT", "--reject-with", "tcp-reset")
				run(r, r.node, "", tool, "-w", "-A", "FORWARD", "-j", "REJECT")
				r.expect(r.outside, r.clusterIP, 0, "refused")
			})
		})
	}
}

func TestInactiveTableKeepsFlowsAndTouchesNoNewOnes(t *testing.T) {
	eachFamily(t, func(r *rig) {
		r.setNode(Node{MasqueradeAll: true})
		must(r, r.table.Commit())
		conn, err := r.dial(r.pod, "tcp", r.clusterIP, 0, patience)
		must(r, err)
		must(r, r.table.SetActive(false))
		_, err = conn.Ask()
		must(r, err)

		ip := map[model.Family]string{model.IPv4: "ip", model.IPv6: "ip6"}[r.family]
		rule := fmt.Sprintf("meta l4proto { tcp, udp } dnat %s to %s", ip, r.at(podNet, 3, 8080))
		nft(r, r.node, `table inet successor { chain in { type nat hook prerouting priority -100; `+rule+`; };
			chain out { type nat hook output priority -100; `+rule+`; }; }`)
		for _, priority := range []uint32{0, EndpointTag | remoteEndpoint, Refuse, Drop} {
			r.tagArrivals(priority)
			for _, to := range []netip.AddrPort{r.clusterIP, r.nodePort, netip.AddrPortFrom(r.clusterIP.Addr(), 81)} {
				r.expect(r.outside, to, 0, "peer")
				r.expect(r.node, to, priority, "peer")
			}
		}
		must(r, r.table.SetActive(true))
		r.expect(r.node, r.clusterIP, 0, "remote masqueraded")
	})
}

func TestEveryPositionOfAPoolGetsItsShare(t *testing.T) {
	for size := 1.0; size <= 8192; size++ {
		// The last position has the smallest share and the first has the largest.
		first, last, undrawn := 0.0, 0.0, 1.0
		for _, modulus := range moduli() {
			m := float64(modulus)
			first += undrawn / m
			if m >= size {
				last += undrawn / m
			}
			undrawn *= max(0, 1-size/m)
		}
		if undrawn != 0 || first*size > 1.05 || last*size < 0.945 {
			t.Fatalf("pool of %v: shares from %.3f to %.3f, and %v undrawn", size, last*size, first*size, undrawn)
		}
	}
}

func TestDrawsReachEveryEndpoint(t *testing.T) {
	r := newRig(t, model.IPv4)
	const size, flows = 5, 1000
	var numbers []uint32
	for i := range uint16(size) {
		r.serve(r.remote, fmt.Sprint(i), r.at(remoteNet, 2, 9000+i))
		r.table.SetEndpoint(uint32(10+i), r.at(remoteNet, 2, 9000+i), false)
		numbers = append(numbers, uint32(10+i))
	}
	r.table.SetPool(r.pool, numbers, false)
	must(t, r.table.Commit())
	counts := map[string]int{}
	for range flows {
		counts[r.outcome(r.node, "udp", r.clusterIP, 0, patience)]++
	}
	for i := range size {
		// The bounds are six standard deviations from the mean.
		if n := counts[fmt.Sprint(i)]; n < 124 || n > 276 {
			t.Fatalf("uneven draws: %v", counts)
		}
	}
}

// An operator who saves the node's ruleset must be able to load it again.
func TestNftCanPrintAndLoadTheTable(t *testing.T) {
	eachFamily(t, func(r *rig) {
		detectors := []model.PodDetector{{Ranges: r.subnet(podNet, 0)}, {Bridge: "cni0"}, {InterfacePrefix: "cali"}}
		for _, pods := range detectors {
			r.setNode(Node{Pods: pods})
			must(r, r.table.Commit())
			listing := nft(r, r.node, "list ruleset")
			for _, want := range []string{
				fmt.Sprintf("f400:3 : %s . 8080", r.addr(remoteNet, 2)), "f500:10 . 0 : f400:3", `comment "a NodePort"`,
			} {
				if !strings.Contains(listing, want) {
					r.Errorf("the listing lacks %q:\n%s", want, listing)
				}
			}
			other := namespace(r, "other")
			run(r, other, listing, "nft", "-f", "-")
			if diff := cmp.Diff(read(r, r.node), read(r, other)); diff != "" {
				r.Errorf("loading the listing changed the table:\n%s", diff)
			}
		}
	})
}
