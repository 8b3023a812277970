package e2e

import (
	"fmt"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/sluice-proxy/sluice/test/internal/each"
	"github.com/sluice-proxy/sluice/test/lab"
)

func threeServers(t *testing.T, l *lab.Lab) (*lab.Service, []*lab.Server) {
	var servers []*lab.Server
	for i := range 3 {
		servers = append(servers, l.Nodes[i%2].AddPod(t, fmt.Sprint("web-", i)).Serve(t, 8080))
	}
	return l.Service("web", servers[0], servers[1], servers[2]), servers
}

func TestADeadEndpointFailsNoConnection(t *testing.T) {
	for name, kill := range map[string]func(*testing.T, *lab.Server){
		"closed": func(_ *testing.T, s *lab.Server) { s.Close() },
		"silent": func(t *testing.T, s *lab.Server) { s.Host.Silence(t) },
	} {
		t.Run(name, func(t *testing.T) {
			each.Lane(t, func(t *testing.T, _, flag string) {
				l := lab.New(t, lab.Options{})
				client := l.Node1.AddPod(t, "client")
				web, servers := threeServers(t, l)
				l.Apply(t, web)
				l.StartSluice(t, flag)
				kill(t, servers[1])

				var clients errgroup.Group
				for i := range 100 {
					clients.Go(func() error {
						_, err := client.Probe(lab.TCP, web.ClusterIP(lab.Families[i%2]), lab.Patience)
						return err
					})
				}
				lab.Must(t, clients.Wait())
				l.Node1.AwaitMetric(t, 1, "sluice_dial_retries_total")
			})
		})
	}
}

func TestAFailingEndpointIsSkippedUnlessAllAre(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{})
	client := l.Node1.AddPod(t, "client")
	web, servers := threeServers(t, l)
	l.Apply(t, web)
	l.Node1.StartSluice(t)
	to := web.ClusterIP(lab.IPv4)

	servers[0].Close()
	client.Tally(t, lab.TCP, to, 300)
	if retries := l.Node1.Metrics(t).Sum("sluice_dial_retries_total"); retries < 1 || retries > 40 {
		t.Errorf("%v dials were retried; about 100 would be without skipping", retries)
	}

	servers[1].Close()
	servers[2].Close()
	for range 20 {
		expectOutcome(t, client.Host, lab.TCP, to, lab.Refused)
	}
	failures := lab.Inspect[struct{ Failures []struct{ Reason string } }](t, l.Node1, "flows", "--failed").Failures
	reasons := map[string]int{}
	for _, failure := range failures {
		reasons[failure.Reason]++
	}
	if reasons["relay-failed"] != 20 || reasons["dial-failed"] == 0 || len(reasons) != 2 {
		t.Errorf("flows --failed lists %v, want 20 times relay-failed, and the dials that retries hid", reasons)
	}
	servers[0].Host.Serve(t, 8080)
	if reply := client.Ask(t, lab.TCP, to); reply.Server != "web-0" {
		t.Errorf("%s answered, want the one that came back", reply.Server)
	}
}

func TestTheLastRefusalReachesADirectClient(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{})
	client := l.Node1.AddPod(t, "client")
	web := l.Service("web", l.Node1.AddPod(t, "web-0").Endpoint(8080),
		l.Node2.AddPod(t, "web-1").Endpoint(8080)).WithLane("direct")
	l.Apply(t, web)
	l.Node1.StartSluice(t)

	for _, family := range lab.Families {
		expectOutcome(t, client.Host, lab.TCP, web.ClusterIP(family), lab.Refused)
	}
	expectMetric(t, l.Node1, 2, "sluice_dial_retries_total")
}

func TestAClosedUDPPortIsReported(t *testing.T) {
	each.Lane(t, func(t *testing.T, _, flag string) {
		l := lab.New(t, lab.Options{NoOffloads: true})
		client := l.Node1.AddPod(t, "client")
		web := l.Service("web", l.Node2.AddPod(t, "closed").Endpoint(8080)).WithNodePort()
		l.Apply(t, web)
		l.Node1.StartSluice(t, flag)
		for _, family := range lab.Families {
			expectOutcome(t, client.Host, lab.UDP, web.ClusterIP(family), lab.Refused)
			expectOutcome(t, l.Outside, lab.UDP, web.NodePort(l.Node1.IP(family)), lab.Refused)
			expectOutcome(t, l.Node1.Host, lab.UDP, web.ClusterIP(family), lab.Refused)
		}
	})
}
