package applications

import (
	"testing"

	"github.com/sluice-proxy/sluice/test/internal/engine"
	"github.com/sluice-proxy/sluice/test/lab"
)

// addPolicedPod adds a pod with the label app. kube-router finds a node's pods by their host IP.
func addPolicedPod(t *testing.T, l *lab.Lab, node *lab.Node, name, app string) *lab.Pod {
	pod := node.AddPodWith(t, name, lab.PodOptions{Labels: map[string]string{"app": app}, Unlisted: true})
	pod.Object.Status.HostIP = node.IPv4.String()
	l.Apply(t, pod.Object)
	return pod
}

// kube-router judges a flow in FORWARD, by IP sets and marks, and rejects what no policy allows.
func TestKubeRouterJudgesServiceFlows(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{APIServer: true})
	confined, stranger := addPolicedPod(t, l, l.Node1, "confined", "confined"), addPolicedPod(t, l, l.Node1, "stranger", "stranger")
	guarded, dead := addPolicedPod(t, l, l.Node2, "guarded", "guarded"), addPolicedPod(t, l, l.Node2, "dead", "guarded")
	allowed, forbidden := guarded.Serve(t, 8080), addPolicedPod(t, l, l.Node2, "forbidden", "forbidden").Serve(t, 8080)

	l.Apply(t, engine.OnlyTo(confined, guarded), engine.OnlyFrom(guarded, confined))
	for _, node := range l.Nodes {
		node.Spawn(t, "kube-router", engine.KubeRouterFlags(l.API.Kubeconfig(lab.AdminUser), node.Name())...)
	}
	l.StartSluice(t)
	confined.AwaitOutcome(t, lab.TCP, forbidden.Host.At(lab.IPv4, 8080), lab.Refused)
	stranger.AwaitOutcome(t, lab.TCP, guarded.At(lab.IPv4, 8080), lab.Refused)

	for _, lane := range []string{"auto", "direct"} {
		open, closed := l.Service("open-"+lane, allowed).WithLane(lane), l.Service("closed-"+lane, forbidden).WithLane(lane)
		mixed := l.Service("mixed-"+lane, allowed, dead.Endpoint(8080), forbidden).WithLane(lane)
		l.Apply(t, open, closed, mixed)
		l.Settle(t)
		reached := forbidden.Connections() + forbidden.Datagrams()
		for _, protocol := range lab.Protocols {
			confined.Await(t, protocol, open.ClusterIP(lab.IPv4), "guarded")
			if lane == "auto" {
				conn, reply := l.Node1.OpenInKernel(t, confined.Host, protocol, open.ClusterIP(lab.IPv4))
				lab.Expect(t, conn, reply)
			}
			stranger.AwaitOutcome(t, protocol, open.ClusterIP(lab.IPv4), lab.Refused)
			confined.AwaitOutcome(t, protocol, closed.ClusterIP(lab.IPv4), lab.Refused)
		}
		// Retries get past the dead endpoint and the forbidden one, and never past the policy.
		if tally := confined.Tally(t, lab.TCP, mixed.ClusterIP(lab.IPv4), 12); tally["guarded"] != 12 {
			t.Errorf("%s was answered by %v", mixed.Name, tally)
		}
		if flows := forbidden.Connections() + forbidden.Datagrams() - reached; flows > 0 {
			t.Errorf("on the lane %s, %d flows reached the forbidden pod", lane, flows)
		}
		stranger.Await(t, lab.TCP, closed.ClusterIP(lab.IPv4), "forbidden")
	}
}
