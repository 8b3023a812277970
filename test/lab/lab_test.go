package lab_test

import (
	"errors"
	"io"
	"slices"
	"testing"

	"github.com/sluice-proxy/sluice/test/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

// Every host reaches every other with no proxy, and is masqueraded only when a
// pod leaves the pod network.
func TestNetwork(t *testing.T) {
	for name, options := range map[string]lab.Options{
		"routed": {},
		"vxlan":  {VXLAN: true, MTU: 1400, NoOffloads: true, NoBridgeNetfilter: true},
	} {
		t.Run(name, func(t *testing.T) {
			l := lab.New(t, options)
			var pods []*lab.Pod
			for _, node := range l.Nodes {
				for name, wiring := range map[string]lab.Wiring{"routed": lab.Routed, "bridged": lab.Bridged,
					"unnumbered": lab.Unnumbered} {
					pod := node.AddPodWith(t, name+"-"+node.Name(), lab.PodOptions{Wiring: wiring})
					pod.Serve(t, 80)
					pods = append(pods, pod)
				}
			}
			l.Outside.Serve(t, 80)
			for _, family := range lab.Families {
				for _, from := range pods {
					if got := from.Ask(t, lab.UDP, l.Outside.At(family, 80)).Source.Addr(); got != from.Node.IP(family) {
						t.Errorf("outside sees %s as %s, want its node", from.Name(), got)
					}
					for _, to := range pods {
						conn, reply := from.Open(t, lab.TCP, to.At(family, 80))
						if reply.Server != to.Name() || reply.Source != conn.Source() {
							t.Errorf("%s to %s: got %+v", from.Name(), to.Name(), reply)
						}
						lab.Must(t, conn.Stream(1, 20_000))
					}
				}
				pods[0].AwaitOutcome(t, lab.UDP, l.Outside.At(family, 81), lab.Refused)
			}
			pods[0].AwaitOutcome(t, lab.TCP, l.Service("unproxied").ClusterIP(lab.IPv4), lab.Dropped)
		})
	}
}

func TestKubeProxyModes(t *testing.T) {
	l := lab.New(t, lab.Options{APIServer: true})
	client := l.Node1.AddBridgedPod(t, "client")
	near, far := l.Node1.AddPod(t, "near").Serve(t, 8080), l.Node2.AddPod(t, "far").Serve(t, 8081)
	for _, mode := range []lab.KubeProxyMode{lab.NFTables, lab.IPTables, lab.IPTablesLegacy} {
		t.Run(string(mode), func(t *testing.T) {
			web := l.Service(string(mode), near).WithLoadBalancer().WithExternalIPs()
			l.Apply(t, web)
			l.Node1.StartKubeProxy(t, mode, "--iptables-min-sync-period=0s")
			l.Apply(t, web.SetEndpoints(far))
			l.Settle(t)
			for _, family := range lab.Families {
				for _, protocol := range lab.Protocols {
					if reply := client.Ask(t, protocol, web.ClusterIP(family)); reply.Server != "far" ||
						reply.Source.Addr() != client.IP(family) {
						t.Errorf("%s %s to the cluster IP: got %+v", family, protocol, reply)
					}
					if reply := l.Outside.Ask(t, protocol, web.LoadBalancerIP(family)); !l.Node1.Owns(reply.Source.Addr()) {
						t.Errorf("%s %s to the load-balancer IP: got %+v", family, protocol, reply)
					}
				}
			}
			if m := l.Node1.Metrics(t); m.Sum("kubeproxy_sync_proxy_rules_duration_seconds_count", "ip_family=IPv6") == 0 {
				t.Error("the metrics show no sync")
			}
		})
	}
}

func TestRunCleansUpAfterAFailure(t *testing.T) {
	var steps []string
	err := lab.Run(io.Discard, func(t lab.TB) {
		t.Cleanup(func() { steps = append(steps, "outer") })
		t.Cleanup(func() { steps = append(steps, "inner") })
		lab.Must(t, errors.New("broken"))
		steps = append(steps, "after the failure")
	})
	if err == nil || err.Error() != "broken" || !slices.Equal(steps, []string{"inner", "outer"}) {
		t.Errorf("Run() = %v after %q", err, steps)
	}
}

func TestACrashFailsTheTest(t *testing.T) {
	err := lab.Run(io.Discard, func(t lab.TB) {
		lab.New(t, lab.Options{}).Node1.Spawn(t, "echo", "WARNING: DATA RACE").AwaitExit(t)
	})
	if err == nil {
		t.Error("a data race in a program's output went unnoticed")
	}
}
