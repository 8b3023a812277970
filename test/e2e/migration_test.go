package e2e

import (
	"net/http"
	"os/exec"
	"strings"
	"testing"

	"github.com/sluice-proxy/sluice/test/lab"
)

func TestMigrationFromKubeProxyAndBack(t *testing.T) {
	t.Parallel()
	for mode, rules := range map[lab.KubeProxyMode]string{
		lab.NFTables: "nftables IPv4 table kube-proxy",
		lab.IPTables: "iptables-nft IPv4 chain KUBE-SERVICES",
	} {
		t.Run(string(mode), func(t *testing.T) {
			t.Parallel()
			l := lab.New(t, lab.Options{APIServer: true})
			node, client := l.Node1, l.Node1.AddPod(t, "client")
			web, servers := threeServers(t, l)
			l.Apply(t, web.SetEndpoints(servers[1]))
			kubeProxy := node.StartKubeProxy(t, mode)
			client.Await(t, lab.TCP, web.ClusterIP(lab.IPv4))
			old, oldReply := client.Open(t, lab.TCP, web.ClusterIP(lab.IPv4))
			datagrams := dialUDP(t, client.Host, web.ClusterIP(lab.IPv4))
			awaitServer(t, datagrams, "web-1")

			daemon := node.LaunchSluice(t)
			daemon.AwaitLog(t, "standing by", rules)
			daemon.AwaitLog(t, "serving")
			client.Ask(t, lab.TCP, web.ClusterIP(lab.IPv6))
			if result := node.CLI(t, "doctor"); result.Code != 2 || !strings.Contains(result.Stdout, "stop kube-proxy") {
				t.Errorf("doctor: %s", result)
			}
			if flows := node.Flows(t); len(flows) > 0 {
				t.Errorf("sluice took %+v while standing by", flows)
			}

			kubeProxy.Kill()
			// Its exit status is no guide, since it also tries what this kernel lacks.
			node.LaunchKubeProxy(t, mode, "--cleanup").AwaitExit(t)
			daemon.AwaitReady(t)
			lab.Expect(t, old, oldReply)
			l.Apply(t, web.SetEndpoints(servers[2]))
			awaitServer(t, datagrams, "web-2")
			ours, ourReply := node.OpenInKernel(t, client.Host, lab.TCP, web.ClusterIP(lab.IPv4))

			daemon.Stop(t)
			node.StartKubeProxy(t, mode)
			lab.Expect(t, ours, ourReply)
			if result := node.CLI(t, "cleanup", "--wait-for-kube-proxy=1m"); result.Code != 0 {
				t.Fatalf("cleanup: %s", result)
			}
			client.Ask(t, lab.TCP, web.ClusterIP(lab.IPv4))
		})
	}
}

func TestUnderTheNameOfKubeProxy(t *testing.T) {
	t.Parallel()
	l, web := nodePortLab(t)
	file := l.WriteFile(t, "config.conf",
		"\ufeffapiVersion: kubeproxy.config.k8s.io/v1alpha1\r\nkind: KubeProxyConfiguration\r\n"+
			"iptables: {masqueradeAll: true}\r\nconntrack: {maxPerCore: 0}\r\nmetricsBindAddress: 127.0.0.1:9999\r\n")
	command := exec.Command(lab.Binary(t), l.Node1.SluiceArgs("--config=" + file)[1:]...)
	command.Args[0] = "/usr/local/bin/kube-proxy"
	client := l.Node1.AddPod(t, "client")
	l.Node1.SpawnCommand(t, command).AwaitLog(t, "serving")

	if reply := client.Ask(t, lab.TCP, web.ClusterIP(lab.IPv4)); !l.Node1.Owns(reply.Source.Addr()) {
		t.Errorf("the endpoint saw %s, want an address of the node", reply.Source)
	}
	if mode, err := l.Node1.Get("http://127.0.0.1:9999/proxyMode"); mode.Status != http.StatusOK || mode.Body != "sluice" {
		t.Errorf("/proxyMode gave %+v, %v", mode, err)
	}
}
