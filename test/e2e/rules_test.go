package e2e

import (
	"strings"
	"testing"

	"github.com/sluice-proxy/sluice/test/lab"
)

func TestADirectNodeGetsIPv4RulesOnlyForTheRelay(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{})
	client := l.Node1.AddPod(t, "client")
	web := l.Service("web", l.Node2.AddPod(t, "web").Serve(t, 8080)).WithNodePort()
	l.Apply(t, web)
	expectRules := func(want bool) {
		t.Helper()
		if rules := l.Node1.Exec(t, "ip", "-4", "rule"); strings.Contains(rules, "fwmark") != want {
			t.Errorf("the rules are:\n%s", rules)
		}
	}
	flags := []string{"--default-lane=direct", "--handoff=false"}
	daemon := l.Node1.StartSluice(t, flags...)
	for _, protocol := range lab.Protocols {
		client.Ask(t, protocol, web.ClusterIP(lab.IPv4))
		l.Node1.Ask(t, protocol, web.NodePort(lab.Loopback.IPv4))
	}
	expectRules(false)

	l.Apply(t, web.WithLane("relay"))
	awaitVerdict(t, client, web, "relay")
	relayed, reply := client.Open(t, lab.TCP, web.ClusterIP(lab.IPv4))
	l.Node1.AwaitCarrier(t, relayed.Source(), "relay", nil)
	expectRules(true)

	// The connection in Go still needs them, under a successor that relays no Service.
	l.Apply(t, web.WithLane("direct"))
	awaitVerdict(t, client, web, "direct")
	l.Node1.LaunchSluice(t, flags...).AwaitLog(t, "msg=serving")
	daemon.Stop(t)
	lab.Expect(t, relayed, reply)
	expectRules(true)
}
