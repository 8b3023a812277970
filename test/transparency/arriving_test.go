package transparency

import (
	"errors"
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/sluice-proxy/sluice/test/lab"
)

// What a proxy left in the kernel serves every pod, also one whose link the proxy has never seen.
func TestAPodArrivesWhileNoProxyServes(t *testing.T) {
	t.Parallel()
	eachSetting(t, usual, func(t *testing.T, w *world) {
		proxy := w.start(t)
		w.everyClient(w.web).expect(t, lab.Answered)
		proxy.Kill()

		t.Run("TheProxyWasKilled", func(t *testing.T) {
			for _, pod := range []*lab.Pod{w.node.AddPod(t, "routed"), w.node.AddBridgedPod(t, "bridged")} {
				between(pod.Host, w.web.ClusterIP).expectSource(t, pod.Addresses)
			}
		})
		t.Run("TheProxyWaitsForItsAPIServer", func(t *testing.T) {
			launchWithoutAPIServer(t, w)
			pod := w.node.AddPod(t, "early")
			between(pod.Host, w.web.ClusterIP).expectSource(t, pod.Addresses)
		})
	})
}

// launchWithoutAPIServer starts the proxy with an API server that accepts connections and says nothing. It returns once
// the proxy is waiting there.
func launchWithoutAPIServer(t *testing.T, w *world) {
	t.Helper()
	var asked atomic.Bool
	mute := w.Router.Handle(t, 6443, func(*net.TCPConn) {
		asked.Store(true)
		<-t.Context().Done()
	})
	kubeconfig := "--kubeconfig=" + w.WriteFile(t, "mute.kubeconfig", fmt.Sprintf(`
apiVersion: v1
kind: Config
current-context: mute
contexts: [{name: mute, context: {cluster: mute}}]
clusters: [{name: mute, cluster: {server: "https://%s"}}]
`, mute.At(lab.IPv4, mute.Port)))
	if control {
		w.node.LaunchKubeProxy(t, w.mode, kubeconfig)
	} else {
		w.node.LaunchSluice(t, append([]string{"--manifests=", kubeconfig}, w.flags...)...)
	}
	lab.Eventually(t, "the proxy to call its API server", func() error {
		if !asked.Load() {
			return errors.New("no connection came")
		}
		return nil
	})
}

// A firewall's reload starts with `nft flush ruleset`. The lab's own masquerading goes too, which no path here needs.
func TestTheRulesetIsFlushed(t *testing.T) {
	t.Parallel()
	eachSetting(t, bothLanes, func(t *testing.T, w *world) {
		w.mode = lab.NFTables
		proxy := w.start(t)
		for round := range 2 {
			w.node.Nft(t, "flush ruleset")
			if control { // kube-proxy finds the loss only when it next writes a change.
				w.Apply(t, w.Service(fmt.Sprint("change-", round), w.server))
			}
			for _, p := range w.everyClient(w.web) {
				p.from.Await(t, p.protocol, p.to)
			}
		}
		if !control {
			t.Run("AndThenCleanedUp", func(t *testing.T) { cleanupRemovesTheTable(t, w, proxy) })
		}
	})
}

func cleanupRemovesTheTable(t *testing.T, w *world, daemon *lab.Process) {
	listTables := func() string { return strings.TrimSpace(w.node.Exec(t, "nft", "list", "tables")) }
	daemon.Stop(t)
	if got := listTables(); got != "table inet sluice" {
		t.Fatalf("the node's tables are %q, want sluice's alone", got)
	}
	result := w.node.CLI(t, "cleanup")
	if result.Code != 0 {
		t.Fatalf("cleanup: %s", result)
	}
	if got := listTables(); got != "" {
		t.Errorf("cleanup left %q", got)
	}
}
