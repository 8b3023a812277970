package operator

import (
	"context"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/sluice-proxy/sluice/test/internal/expect"
	"github.com/sluice-proxy/sluice/test/lab"
)

// foreignRules are like those of the kubelet, a policy engine and a CNI. One has counted a packet already.
const foreignRules = `*filter
:KUBE-ROUTER-FORWARD - [0:0]
:KUBE-POD-FW-ABC - [0:0]
[7:700] -A FORWARD -i nothing -j KUBE-ROUTER-FORWARD
-A KUBE-ROUTER-FORWARD -p tcp -m tcp --dport 1
-A KUBE-ROUTER-FORWARD -p tcp -m tcp --dport 2 -g KUBE-POD-FW-ABC
-A KUBE-POD-FW-ABC -m comment --comment "a policy" -j DROP
COMMIT
`

// rulesOf lists both families' rules, without the kubelet's guard for loopback, which kube-proxy also writes.
func rulesOf(t *testing.T, node *lab.Node, backend string) (rules []string) {
	for _, program := range []string{"iptables-", "ip6tables-"} {
		for line := range strings.Lines(node.Exec(t, program+backend+"-save", "--counters")) {
			if strings.Contains(line, "KUBE-") && !strings.Contains(line, "KUBE-FIREWALL") {
				rules = append(rules, line)
			}
		}
	}
	return rules
}

func TestAMoveNeedsNoKubeProxyBinaryAndRefusesNothing(t *testing.T) {
	t.Parallel()
	for mode, flags := range map[lab.KubeProxyMode][]string{
		lab.NFTables: {"--remove-kube-proxy-rules"}, lab.IPTables: {"--remove-kube-proxy-rules"}, lab.IPTablesLegacy: nil,
	} {
		t.Run(string(mode), func(t *testing.T) {
			t.Parallel()
			l := lab.New(t, lab.Options{APIServer: true})
			node, client := l.Node1, l.Node1.AddPod(t, "client")
			web := l.Service("web", node.AddPod(t, "web-0").Serve(t, 8080),
				l.Node2.AddPod(t, "web-1").Serve(t, 8080)).WithLoadBalancer()
			l.Apply(t, web, l.Service("empty"))
			backend := map[bool]string{true: "legacy", false: "nft"}[mode == lab.IPTablesLegacy]
			for _, program := range []string{"iptables-", "ip6tables-"} {
				node.Exec(t, program+backend+"-restore", "--counters", l.WriteFile(t, "rules", foreignRules))
			}
			before := rulesOf(t, node, backend)
			kubeProxy := node.StartKubeProxy(t, mode)
			client.Await(t, lab.TCP, web.ClusterIP(lab.IPv6))
			l.Outside.Await(t, lab.TCP, web.NodePort(node.IPv4))
			old, oldReply := l.Outside.Open(t, lab.TCP, web.NodePort(node.IPv4))

			daemon := node.LaunchSluice(t, flags...)
			daemon.AwaitLog(t, "serving")
			expect.Output(t, node.CLI(t, "remove-kube-proxy-rules"), 1, "kube-proxy seems to be running")
			expect.Output(t, node.CLI(t, "explain", "default/web"), 2, "sluice does not serve this node")

			stop := keepConnecting(t, l.Outside, web.NodePort(node.IPv4), web.NodePort(node.IPv6))
			stopInside := keepConnecting(t, client.Host, web.ClusterIP(lab.IPv4))
			kubeProxy.Kill()
			if flags == nil {
				expect.Output(t, node.CLI(t, "remove-kube-proxy-rules"), 0,
					"removed iptables-legacy IPv6 chain KUBE-SERVICES")
			}
			daemon.AwaitReady(t)
			node.AwaitMetric(t, 10, "sluice_flows_total")
			stop()
			stopInside()
			lab.Expect(t, old, oldReply)
			if diff := cmp.Diff(before, rulesOf(t, node, backend)); diff != "" {
				t.Errorf("the rules are not as they were before kube-proxy (-want +got):\n%s", diff)
			}
			if tables := node.Exec(t, "nft", "list", "tables"); strings.Contains(tables, "kube-proxy") {
				t.Errorf("nftables still has %s", tables)
			}
		})
	}
}

// keepConnecting opens one connection after another to each frontend. None may fail.
func keepConnecting(t *testing.T, from *lab.Host, frontends ...netip.AddrPort) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	for _, to := range frontends {
		running.Go(func() {
			for ; ctx.Err() == nil; time.Sleep(3 * time.Millisecond) {
				if _, err := from.Probe(lab.TCP, to, lab.Patience); err != nil {
					t.Errorf("to %s: %v", to, err)
					return
				}
			}
		})
	}
	stop = func() {
		cancel()
		running.Wait()
	}
	t.Cleanup(stop)
	return stop
}

func TestTheRemainsOfTheIPVSModeAreRemoved(t *testing.T) {
	t.Parallel()
	node := lab.New(t, lab.Options{}).Node1
	node.Exec(t, "sh", "-ec", `ip link add kube-ipvs0 type bridge
		ipset create KUBE-CLUSTER-IP hash:ip,port; ipset create KUBE-SRC-POLICY hash:ip
		iptables-nft -t nat -N KUBE-SERVICES; iptables-nft -t nat -N KUBE-MARK-MASQ; iptables-nft -t nat -N CNI-HOSTPORT
		iptables-nft -t nat -A PREROUTING -j KUBE-SERVICES; iptables-nft -t nat -A CNI-HOSTPORT -j KUBE-MARK-MASQ
		iptables-nft -t nat -A KUBE-SERVICES -m set --match-set KUBE-CLUSTER-IP dst,dst -j KUBE-MARK-MASQ`)
	node.StartSluice(t, "--remove-kube-proxy-rules")
	got := node.Exec(t, "sh", "-c",
		"ip -brief link | grep -o kube-ipvs0; ipset list -name; iptables-nft -t nat -S | grep KUBE")
	if want := "KUBE-SRC-POLICY\n-N KUBE-MARK-MASQ\n-A CNI-HOSTPORT -j KUBE-MARK-MASQ"; strings.TrimSpace(got) != want {
		t.Errorf("the node has\n%s\nwant\n%s", got, want)
	}
}
