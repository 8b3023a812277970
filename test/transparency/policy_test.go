package transparency

import (
	"errors"
	"testing"

	networkingv1 "k8s.io/api/networking/v1"

	"github.com/sluice-proxy/sluice/test/lab"
)

// A policy does not change the lane: on default settings an isolated pod gets all that the relay offers, and the
// engine's rules still judge each of its flows.
func TestAPodUnderDefaultDeny(t *testing.T) {
	t.Parallel()
	w := newWorld(t, lab.Options{})
	closed, silent := w.Node2.AddPod(t, "closed"), w.Node2.AddPod(t, "silent")
	silent.Silence(t)
	halfDead := map[string]*lab.Service{
		"Closed": w.Service("half-closed", w.server, closed.Endpoint(serverPort)),
		"Silent": w.Service("half-silent", w.server, silent.Endpoint(serverPort)),
	}
	forbiddenServer := w.Node2.AddPod(t, "forbidden").Serve(t, serverPort)
	forbidden := w.Service("forbidden", forbiddenServer)
	w.Apply(t, halfDead["Closed"], halfDead["Silent"], forbidden,
		w.pod.Policy(networkingv1.PolicyTypeEgress), w.pod.Policy(networkingv1.PolicyTypeIngress))
	fromPod, toPod := "iifname "+w.pod.NodeLink, "oifname "+w.pod.NodeLink
	allowed := both(fromPod+" $ip daddr { %s, %s, %s } accept",
		w.server.Host.Addresses, closed.Addresses, silent.Addresses)
	addTable(t, w.node.Host,
		chain("filter forward 0", acceptReplies, allowed, fromPod+" drop", toPod+" drop"),
		chain("filter input 0", acceptReplies, acceptDiscovery, fromPod+" drop"))
	w.start(t)

	t.Run("IsServedWhereTheRulesAllow", func(t *testing.T) {
		between(w.pod.Host, w.web.ClusterIP).expectSource(t, w.pod.Addresses)
	})
	t.Run("IsDeniedWhereTheRulesDeny", func(t *testing.T) {
		between(w.pod.Host, forbidden.ClusterIP).expect(t, lab.Dropped)
		if flows := forbiddenServer.Connections() + forbiddenServer.Datagrams(); flows > 0 {
			t.Errorf("the forbidden endpoint saw %d flows", flows)
		}
		between(w.node.Host, forbidden.ClusterIP).expect(t, lab.Answered)
	})
	if control {
		return
	}
	t.Run("IsRelayedAndHandedOff", func(t *testing.T) { isRelayedAndHandedOff(t, w) })
	for name, service := range halfDead {
		t.Run("IsRetriedPastAnEndpointThatIs"+name, func(t *testing.T) { isRetried(t, w, service) })
	}
}

func isRelayedAndHandedOff(t *testing.T, w *world) {
	for _, p := range between(w.pod.Host, w.web.ClusterIP) {
		before := w.node.Metrics(t).Sum("sluice_relay_flows_total")
		conn, reply := w.node.OpenInKernel(t, p.from, p.protocol, p.to)
		lab.Expect(t, conn, reply)
		w.node.AwaitMetric(t, before+1, "sluice_relay_flows_total")
	}
}

// isRetried connects until the relay has drawn the dead endpoint. No connection may fail meanwhile.
func isRetried(t *testing.T, w *world, service *lab.Service) {
	retries := func() float64 { return w.node.Metrics(t).Sum("sluice_dial_retries_total", "lane=relay") }
	for _, family := range lab.Families {
		before := retries()
		lab.Eventually(t, "the relay to retry a connection over "+string(family), func() error {
			w.pod.Tally(t, lab.TCP, service.ClusterIP(family), 4)
			if retries() == before {
				return errors.New("it has retried none")
			}
			return nil
		})
	}
}
