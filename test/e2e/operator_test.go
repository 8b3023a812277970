package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/sluice-proxy/sluice/test/internal/expect"
	"github.com/sluice-proxy/sluice/test/lab"
)

func TestToolsWorkWithAndWithoutTheDaemon(t *testing.T) {
	t.Parallel()
	l, web := nodePortLab(t)
	node, client := l.Node1, l.Node1.AddPod(t, "client")
	expect.Output(t, node.CLI(t, "status"), 1, "no state")
	daemon := node.StartSluice(t)
	conn, reply := node.OpenInKernel(t, client.Host, lab.TCP, web.ClusterIP(lab.IPv4))
	expect.Output(t, node.CLI(t, "status"), 0, "ok", client.NodeLink, "relay for 1 Services")
	expect.Output(t, node.CLI(t, "services", "web"), 0, "ready", "NodePort")
	expect.Output(t, node.CLI(t, "explain", web.ClusterIP(lab.IPv4).String()), 0, "relayed", "an address of this node")
	expect.Output(t, node.CLI(t, "doctor"), 0, "kernel")
	expect.Output(t, node.CLI(t, "cleanup"), 1, "a daemon is running")

	daemon.Kill()
	expect.Output(t, node.CLI(t, "status"), 2, "no daemon is running", "closed")
	expect.Output(t, node.CLI(t, "services"), 0, "default/web", reply.Local.String())
	expect.Output(t, node.CLI(t, "services", "other/web"), 1, "serves no Service")
	expect.Output(t, node.CLI(t, "flows", "--service=web", "--carrier=handoff"), 0, conn.Source().String(),
		reply.Source.String())
	expect.Output(t, node.CLI(t, "explain", web.ClusterIP(lab.IPv4).String(), "--from="+client.IPv4.String()), 0,
		"direct: the relay is stopped")
	expect.Output(t, node.CLI(t, "explain", "192.0.2.99:80"), 0, "untouched")
	expect.Output(t, node.CLI(t, "explain", "192.0.2.99"), 1, "not an address and port")
	expect.Output(t, node.CLI(t, "explain", "web"), 1, "only the daemon can explain a name")
	if flows := node.Flows(t, "--protocol=udp"); len(flows) > 0 {
		t.Errorf("a filter for UDP gave %+v", flows)
	}
}

// finding is one of doctor's checks.
type finding struct{ Name, Result, Detail, Fix string }

// expectFinding runs doctor, and returns the check of that name and result whose detail has all the texts.
func expectFinding(t *testing.T, node *lab.Node, name, result string, texts ...string) finding {
	t.Helper()
	checks := lab.Inspect[struct{ Checks []finding }](t, node, "doctor").Checks
	for _, check := range checks {
		lacks := func(text string) bool { return !strings.Contains(check.Detail, text) }
		if check.Name == name && check.Result == result && !slices.ContainsFunc(texts, lacks) {
			return check
		}
	}
	t.Fatalf("want a check %q that is %q and says %q, got %+v", name, result, texts, checks)
	return finding{}
}

func TestDoctorNamesEachDifferenceFromKubeProxy(t *testing.T) {
	t.Parallel()
	node := lab.New(t, lab.Options{}).Node1
	node.Nft(t, `table inet wall {
		chain in { type filter hook input priority 0; policy drop; }
		chain out { type filter hook output priority 0; policy drop; }
	}`)
	expectFinding(t, node, "firewall", "ok")
	expectFinding(t, node, "ipsec", "ok")

	node.Nft(t, `table inet wall {
		chain zones { type filter hook prerouting priority raw; ct zone set 5; }
		chain classes { type route hook output priority mangle; meta priority set 0x10002; }
		chain through { type filter hook forward priority 0; policy drop; }
	}`)
	node.Exec(t, "ip6tables-legacy", "-A", "OUTPUT", "-m", "owner", "--uid-owner", "7")
	node.Exec(t, "ip", "xfrm", "policy", "add", "dst", "192.0.2.0/24", "dir", "out", "tmpl", "proto", "esp")
	expectFinding(t, node, "firewall", "warning", "ip6tables-legacy filter OUTPUT", "sending socket", "goes direct",
		"localhost NodePort")
	expectFinding(t, node, "firewall", "warning", "inet wall zones", "zone 0")
	expectFinding(t, node, "firewall", "warning", "inet wall classes", "packet priority")
	expectFinding(t, node, "firewall", "warning", "inet wall through", "as under kube-proxy")
	expectFinding(t, node, "ipsec", "warning", "no flow is bypassed", "pods' flows")
	expect.Output(t, node.CLI(t, "doctor"), 0, "fix: keep Service traffic in zone 0")
}

func TestDoctorsRuleOpensAForwardChainThatDrops(t *testing.T) {
	t.Parallel()
	l, web := nodePortLab(t)
	node, nodePort := l.Node1, web.NodePort(l.Node1.IPv4)
	node.StartSluice(t)
	node.Exec(t, "iptables-legacy", "-P", "FORWARD", "DROP")
	expectOutcome(t, l.Outside, lab.TCP, nodePort, lab.Dropped)

	check := expectFinding(t, node, "firewall", "warning", "iptables-legacy filter FORWARD", "sluice does not")
	node.Exec(t, "sh", "-c", strings.Split(check.Fix, "`")[1])
	l.Outside.Ask(t, lab.TCP, nodePort)
}

func TestDoctorChecksWhatTheDaemonHasMade(t *testing.T) {
	t.Parallel()
	l, _ := nodePortLab(t)
	node := l.Node1
	if result := node.CLI(t, "doctor"); result.Code != 0 || strings.Contains(result.Stdout, "inet sluice") {
		t.Errorf("before the first start: %s", result)
	}
	daemon := node.StartSluice(t)
	expectFinding(t, node, "table", "ok", "active")
	expectFinding(t, node, "relay", "ok")

	// A frozen daemon repairs nothing.
	daemon.Signal(syscall.SIGSTOP)
	defer daemon.Kill()
	node.Exec(t, "ip", "link", "set", "sluice-relay", "down")
	expectFinding(t, node, "relay", "warning", "sluice-relay")
	for _, family := range []string{"-4", "-6"} {
		node.Exec(t, "ip", family, "route", "flush", "table", "local", "proto", "115")
	}
	expectFinding(t, node, "table", "failed", "inactive")
	node.Nft(t, "delete table inet sluice")
	expect.Output(t, node.CLI(t, "doctor"), 2, "inet sluice is missing")
}

func TestDoctorNotesWhatAnEarlierReleaseLeft(t *testing.T) {
	t.Parallel()
	node := lab.New(t, lab.Options{}).Node1
	if result := node.CLI(t, "doctor"); strings.Contains(result.Stdout, "earlier release") {
		t.Errorf("on a new node: %s", result)
	}
	node.Exec(t, "ip", "link", "add", "sluice0", "type", "veth", "peer", "name", "sluice1")
	expectFinding(t, node, "upgrade", "ok", "earlier release")
}

func TestCleanupLeavesTheNodeAsItWas(t *testing.T) {
	t.Parallel()
	l, web := nodePortLab(t)
	node, client := l.Node1, l.Node1.AddBridgedPod(t, "client")
	node.Exec(t, "ip", "rule", "add", "priority", "7", "fwmark", "1", "table", "77")
	describe := func() string {
		return node.Exec(t, "sh", "-c", "ip -brief link; ip rule; ip -6 rule; ip route show table all | grep -v "+
			"'fe80\\|ff00'; tc qdisc; find "+node.BPFFS)
	}
	before := describe()
	node.StartSluice(t, "--fwmark=0x100000", "--route-table=500").Kill()
	client.Ask(t, lab.TCP, web.ClusterIP(lab.IPv4))
	for range 2 {
		if result := node.CLI(t, "cleanup"); result.Code != 0 {
			t.Fatalf("cleanup: %s", result)
		}
	}
	if after := describe(); after != before {
		t.Errorf("before:\n%s\nafter:\n%s", before, after)
	}
	if _, err := os.Stat(node.StateDir); err == nil {
		t.Error("the state directory is still there")
	}
	expectOutcome(t, client.Host, lab.TCP, web.ClusterIP(lab.IPv4), lab.Dropped)
}

func TestAMissingPrerequisiteGivesOneLine(t *testing.T) {
	t.Parallel()
	l, _ := nodePortLab(t)
	run := append([]string{lab.Binary(t)}, l.Node1.SluiceArgs()...)
	for want, args := range map[string][]string{
		"CAP_NET_ADMIN": append([]string{"setpriv", "--bounding-set=-net_admin"}, run...),
		"mount -t bpf":  append(run[:len(run):len(run)], "--bpffs="+l.Dir),
		"--manifests":   append(run[:len(run):len(run)], "--manifests="+filepath.Join(l.Dir, "absent")),
	} {
		result := l.Node1.TryExec(t, nil, args[0], args[1:]...)
		expect.Output(t, result, 1, want)
		if strings.Count(result.Stderr, "\n") != 1 {
			t.Errorf("want one line, got %s", result)
		}
	}
	if _, err := l.Node1.Link("sluice-relay"); err == nil {
		t.Error("a daemon that did not start has left its link")
	}
}

func TestABadManifestKeepsTheLastGoodState(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{})
	client, server := l.Node1.AddPod(t, "client"), l.Node2.AddPod(t, "server").Serve(t, 8080)
	good := fmt.Sprintf(`apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  clusterIP: 10.96.0.80
  ports: [{port: 80}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: web, labels: {kubernetes.io/service-name: web}}
addressType: IPv4
ports: [{port: 8080}]
endpoints: [{addresses: [%s]}]
`, server.Host.IPv4)
	to := lab.ServiceNetwork.Nth(80).At(lab.IPv4, 80)
	l.WriteFile(t, "manifests/web.yaml", good)
	daemon := l.Node1.StartSluice(t)
	client.Ask(t, lab.TCP, to)

	l.WriteFile(t, "manifests/web.yaml", strings.Replace(good, "port: 80}", "port: eighty}", 1))
	daemon.AwaitLog(t, "web.yaml:6:", "spec.ports.port")
	expect.Output(t, l.Node1.CLI(t, "status"), 2, "web.yaml:6:")
	l.Settle(t)
	client.Ask(t, lab.TCP, to)
	daemon.Restart(t)
	client.Ask(t, lab.TCP, to)

	lab.Must(t, os.Remove(filepath.Join(l.Manifests, "web.yaml")))
	client.AwaitOutcome(t, lab.TCP, to, lab.Dropped)
}

func TestMetricsAreCleanAndDocumented(t *testing.T) {
	t.Parallel()
	l, web := nodePortLab(t)
	l.Node1.StartSluice(t, "--metrics-per-service")
	l.Outside.Ask(t, lab.TCP, web.NodePort(l.Node1.IPv4))
	expectMetric(t, l.Node1, 1, "sluice_service_flows_total")
	page, err := l.Node1.Get(lab.MetricsURL + "/metrics")
	lab.Must(t, err)
	if result := l.Node1.TryExec(t, strings.NewReader(page.Body), "promtool", "check", "metrics"); result.Code != 0 {
		t.Errorf("promtool: %s", result)
	}

	read := func(path string) string {
		text, err := os.ReadFile(path)
		lab.Must(t, err)
		return string(text)
	}
	names := regexp.MustCompile(`\b(?:sluice|kubeproxy)_[a-z_]+`)
	manual := read("../../docs/metrics.md")
	for _, match := range regexp.MustCompile(`# TYPE ((?:sluice|kubeproxy)_\S+)`).FindAllStringSubmatch(page.Body, -1) {
		if !strings.Contains(manual, "`"+match[1]+"`") {
			t.Errorf("docs/metrics.md lacks %s", match[1])
		}
	}
	monitoring := read("../../deploy/monitoring/alerts.yaml") + read("../../deploy/monitoring/dashboard.json")
	for _, name := range names.FindAllString(manual+monitoring, -1) {
		// That one has series only while a connection is held, and the balancing tests check it.
		if !strings.Contains(page.Body, name) && name != "sluice_held_connections" {
			t.Errorf("the manual, an alert or the dashboard uses %s, which the daemon does not export", name)
		}
	}
}

func TestHollowNodes(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{APIServer: true})
	l.Apply(t, l.Service("web", l.Outside.Endpoint(8080)))
	command := exec.Command(lab.Binary(t), "hollow", "--nodes=20", "--hostname-override=hollow",
		"--kubeconfig="+l.API.Kubeconfig(lab.SluiceUser))
	// In a user namespace that maps no one, it has no privilege at all.
	command.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWUSER}
	l.Node1.SpawnCommand(t, command)
	lab.Eventually(t, "every hollow node to be ready", func() error {
		if ready, err := l.Node1.Get(lab.MetricsURL + "/readyz"); ready.Body != "ok" {
			return fmt.Errorf("%+v: %w", ready, err)
		}
		return nil
	})
	before := l.Node1.Metrics(t).Sum("sluice_endpoints")
	l.Apply(t, l.Service("later", l.Outside.Endpoint(8080)))
	l.Node1.AwaitMetric(t, before+20*4, "sluice_endpoints")
	l.Node1.AwaitMetric(t, 2, "sluice_services", "node=hollow-19")
}

// The README shows what the demo prints. Only the counts and the choice of server may differ.
func TestDemo(t *testing.T) {
	t.Parallel()
	output, err := lab.Command(t, lab.Binary(t), "demo").CombinedOutput()
	readme, readErr := os.ReadFile("../../README.md")
	lab.Must(t, readErr)
	_, shown, _ := strings.Cut(string(readme), "$ sudo make demo\n")
	shown, _, _ = strings.Cut(shown, "```")
	byChance := regexp.MustCompile(`(web-\d) \d+|(by |  )web-\d( sees|\n)|rule, web-\d`)
	if got, want := byChance.ReplaceAllString(string(output), "$1…"),
		byChance.ReplaceAllString(shown, "$1…"); err != nil || got != want {
		t.Errorf("sluice demo: %v\n%s\nwant\n%s", err, got, want)
	}
}
