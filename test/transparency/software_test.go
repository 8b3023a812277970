package transparency

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"
	corev1 "k8s.io/api/core/v1"

	"github.com/sluice-proxy/sluice/internal/netlab"
	"github.com/sluice-proxy/sluice/internal/netlab/echo"
	"github.com/sluice-proxy/sluice/test/lab"
)

func TestOtherSoftware(t *testing.T) {
	t.Parallel()
	inTurn(t, bothLanes, []scenario{
		{"ARuleForTheNodesSocketsMissesOtherClients", aRuleForTheNodesSocketsMissesOtherClients},
		{"AHostPortOnAFrontendDelaysNothing", aHostPortOnAFrontendDelaysNothing},
		{"ADatagramFromANodePortsNumberIsAnswered", aDatagramFromANodePortsNumberIsAnswered},
		{"AMacvlanPodIsLeftAlone", aMacvlanPodIsLeftAlone},
		{"AClientIsBoundToALink", aClientIsBoundToALink},
		{"AnEndpointIsAPortThatDockerPublishes", anEndpointIsAPortThatDockerPublishes},
		{"TFTPWorksWithItsHelper", tftpWorksWithItsHelper},
		{"PassiveFTPWorksWithItsHelper", passiveFTPWorksWithItsHelper},
		{"TheNATRulesOfIptablesApply", theNATRulesOfIptablesApply},
	})
}

// Istio's ambient mode gives the kubelet's probes an address of their own, and knows them by their local socket.
func aRuleForTheNodesSocketsMissesOtherClients(t *testing.T, w *world) {
	probe := lab.Addresses{IPv4: netip.MustParseAddr("169.254.7.127"), IPv6: netip.MustParseAddr("fd16:9254:7127::1")}
	meshed := w.node.AddPod(t, "meshed")
	service := w.Service("meshed", meshed.Serve(t, serverPort)).WithNodePort().WithExternalLocal()
	w.publish(t, service)
	appendNAT(t, w.node.Host, "nft", func(family lab.Family) string {
		return fmt.Sprintf("POSTROUTING -m owner --socket-exists -p tcp -d %s -j SNAT --to-source %s",
			meshed.IP(family), probe.IP(family))
	})

	between(w.node.Host, at(meshed.Addresses, serverPort)).only(lab.TCP).expectSource(t, probe)
	between(w.pod.Host, service.ClusterIP).expectSource(t, w.pod.Addresses)
	between(w.Outside, w.nodePort(service)).expectSource(t, w.Outside.Addresses)
}

// k3s's ServiceLB gives a Service the node's address, and runs a pod with the Service's port as its hostPort. Either
// rule may win, since that pod only forwards to the Service.
func aHostPortOnAFrontendDelaysNothing(t *testing.T, w *world) {
	const port = 8081
	service := onPort(w.Service("service-lb", w.server), port).WithLoadBalancer()
	service.Status.LoadBalancer.Ingress = []corev1.LoadBalancerIngress{
		{IP: w.node.IPv4.String()}, {IP: w.node.IPv6.String()},
	}
	publishPort(t, w.node, "nft", port, w.node.AddPod(t, "service-lb").Serve(t, port))
	w.publish(t, service)
	for _, client := range []*lab.Host{w.Outside, w.pod.Host, w.node.Host} {
		between(client, at(w.node.Addresses, port)).expectNoDelay(t)
	}
}

// The answer comes to the node's address and a node port's number, but conntrack knows it as a reply.
func aDatagramFromANodePortsNumberIsAnswered(t *testing.T, w *world) {
	// Nothing listens at the endpoint, or it and the peer would echo a stray answer to each other for ever.
	service := w.Service("same-number", w.server.Host.Endpoint(9)).WithNodePort()
	w.publish(t, service)
	// Each sender has its own peer. With one peer, masquerading would have to give the second sender another port.
	for i, sender := range []*lab.Host{w.pod.Host, w.node.Host} {
		peer := w.Outside.Serve(t, 7000+i)
		between(sender, at(w.Outside.Addresses, peer.Port)).only(lab.UDP).check(t, func(p path) error {
			socket, err := sender.ListenUDP(service.NodePort(sender.IP(p.family())))
			if err != nil {
				return err
			}
			defer socket.Close()
			answer, err := exchange(socket, p.to, "?")
			seen := service.NodePort(w.node.IP(p.family())).String()
			if err == nil && !strings.Contains(string(answer.payload), seen) {
				return fmt.Errorf("the peer said %q, want it to see %s", answer.payload, seen)
			}
			return err
		})
	}
}

// A macvlan pod's packets cross the node's uplink, but never the node's IP stack.
func aMacvlanPodIsLeftAlone(t *testing.T, w *world) {
	balancer := balancerIPs(w.web)
	hold(t, w.Node2.Host, "lo", alone(balancer)...)
	serveAt(t, w.Node2.Host, "holder", balancer, lab.ServicePort)

	pod := newHost(t, "macvlan", lab.NodeNetwork.Nth(60))
	uplink, err := w.node.Link(lab.Uplink)
	lab.Must(t, err)
	attributes := netlink.NewLinkAttrs()
	attributes.Name, attributes.ParentIndex, attributes.Namespace = "net1", uplink.Attrs().Index, netlink.NsFd(pod.FD())
	lab.Must(t, w.node.Netlink().LinkAdd(&netlink.Macvlan{LinkAttrs: attributes, Mode: netlink.MACVLAN_MODE_BRIDGE}))
	t.Cleanup(func() { _ = pod.DeleteLink("net1") })
	lab.Must(t, pod.SetUp("net1", true))
	lab.Must(t, pod.AddAddresses("net1", within(lab.NodeNetwork, pod.Addresses)...))
	for _, family := range lab.Families {
		lab.Must(t, pod.SetRoutes(netlab.Route{To: netlab.Only(balancer.IP(family)), Via: w.Node2.IP(family)}))
	}

	between(pod, w.web.LoadBalancerIP).expectSource(t, pod.Addresses)
}

func aClientIsBoundToALink(t *testing.T, w *world) {
	dialer := &net.Dialer{Timeout: lab.Patience, Control: func(_, _ string, raw syscall.RawConn) error {
		var err error
		closed := raw.Control(func(fd uintptr) { err = syscall.BindToDevice(int(fd), lab.Uplink) })
		return errors.Join(closed, err)
	}}
	between(w.node.Host, w.web.ClusterIP).check(t, func(p path) error {
		conn, err := p.from.DialWith(context.Background(), dialer, strings.ToLower(string(p.protocol)), p.to.String())
		if err != nil {
			return err
		}
		defer conn.Close()
		_, err = echo.NewConn(conn, lab.Patience).Ask()
		return err
	})
}

// conntrack translates a destination only once, so Docker's rule does not see a flow that a Service sent to its port.
// docker-proxy listens there for such flows.
func anEndpointIsAPortThatDockerPublishes(t *testing.T, w *world) {
	const port = 8082
	publishPort(t, w.node, "nft", port, w.node.AddPod(t, "container").Serve(t, serverPort))
	service := w.Service("published", w.node.Serve(t, port)).WithNodePort()
	w.publish(t, service)
	w.everyClient(service).expect(t, lab.Answered)
}

func theNATRulesOfIptablesApply(t *testing.T, w *world) {
	for i, backEnd := range []string{"legacy", "nft"} {
		t.Run(backEnd, func(t *testing.T) {
			hostPort := 8090 + i
			publishPort(t, w.node, backEnd, hostPort, w.node.AddPod(t, "host-port-"+backEnd).Serve(t, serverPort))
			appendNAT(t, w.node.Host, backEnd, func(family lab.Family) string {
				return fmt.Sprintf("POSTROUTING -s %s -d %s -j MASQUERADE", w.pod.IP(family), w.server.Host.IP(family))
			})
			w.everyClient(w.web).expectSource(t, w.node.Addresses)
			between(w.Outside, at(w.node.Addresses, hostPort)).expectSource(t, w.Outside.Addresses)
		})
	}
}

// The proxy takes no port of the node, apart from those of its health and metrics.
func TestAHostProcessBindsAnyPort(t *testing.T) {
	t.Parallel()
	// cert-manager's webhook listens here on EKS, and so did the relay of the first release.
	const webhookPort = 10260
	// Without hand-off the relay keeps its sockets for as long as the test looks.
	staying := setting{"relay", []string{"--default-lane=relay", "--handoff=false"}}
	eachSetting(t, []setting{staying, direct}, func(t *testing.T, w *world) {
		held := bindEverywhere(t, w.node, webhookPort)
		w.start(t)
		w.everyClient(w.web).expect(t, lab.Answered)
		for _, socket := range held {
			lab.Must(t, socket.Close())
		}
		bindEverywhere(t, w.node, webhookPort)

		for i, p := range between(w.pod.Host, w.web.ClusterIP) {
			// No socket of the node gets a port this low by chance.
			conn, err := p.from.DialFrom(p.protocol, w.pod.At(p.family(), 20000+i), p.to, lab.Patience)
			lab.Must(t, err)
			t.Cleanup(func() { _ = conn.Close() })
			reply, err := conn.Ask()
			lab.Must(t, err)
			bindEverywhere(t, w.node, int(reply.Source.Port()))
			lab.Expect(t, conn, reply)
		}
	})
}

// bindEverywhere takes a TCP and a UDP port on all of the node's addresses, until t ends.
func bindEverywhere(t *testing.T, node *lab.Node, port int) []io.Closer {
	t.Helper()
	everywhere := netip.AddrPortFrom(netip.IPv6Unspecified(), uint16(port))
	listener, err := node.ListenTCP(everywhere)
	lab.Must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	socket, err := node.ListenUDP(everywhere)
	lab.Must(t, err)
	t.Cleanup(func() { _ = socket.Close() })
	return []io.Closer{listener, socket}
}

// k3s's load balancer is such a pod. It sends back the very skb that it got, with whatever the node has noted there.
func TestAPodThatForwardsOneServiceToAnother(t *testing.T) {
	t.Parallel()
	eachSetting(t, bothLanes, func(t *testing.T, w *world) {
		forwarder := w.node.AddPod(t, "forwarder")
		lab.Must(t, forwarder.Forward())
		forwarder.Nft(t, fmt.Sprintf(`table inet forwarder {
			chain in { type nat hook prerouting priority dstnat; tcp dport %[1]d dnat ip to %[2]s; tcp dport %[1]d dnat ip6 to %[3]s; }
			chain out { type nat hook postrouting priority srcnat; meta l4proto tcp masquerade; }
		}`, serverPort, w.web.ClusterIP(lab.IPv4), w.web.ClusterIP(lab.IPv6)))
		front := w.Service("front", forwarder.Endpoint(serverPort))
		w.Apply(t, front)
		w.start(t)
		for _, family := range lab.Families {
			conn, reply := w.pod.Open(t, lab.TCP, front.ClusterIP(family))
			if !control && w.flags[0] == relay.flags[0] {
				w.node.AwaitCarrier(t, conn.Source(), "handoff", func() { lab.Expect(t, conn, reply) })
			}
			lab.Expect(t, conn, reply)
		}
	})
}
