package transparency

import (
	"slices"
	"testing"

	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/sluice-proxy/sluice/test/lab"
)

// Only kube-proxy's nftables mode drops what goes to an address of the Service range that no Service has. A cluster in
// iptables mode may have real hosts there.
func TestARealHostInsideTheServiceRange(t *testing.T) {
	t.Parallel()
	for mode, want := range map[lab.KubeProxyMode]lab.Outcome{lab.IPTables: lab.Answered, lab.NFTables: lab.Dropped} {
		t.Run(string(mode), func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, lab.Options{}, "--proxy-mode="+string(mode))
			w.mode = mode
			if w.API == nil { // An API server makes this object itself.
				w.Apply(t, &networkingv1.ServiceCIDR{
					ObjectMeta: metav1.ObjectMeta{Name: "kubernetes"},
					Spec:       networkingv1.ServiceCIDRSpec{CIDRs: lab.ServiceNetwork.Strings()},
				})
			}
			// The host is wired as a pod is, so that its replies cross the node too.
			inside := lab.ServiceNetwork.Nth(9000)
			host := w.node.AddPodWith(t, "real-host", lab.PodOptions{Addresses: inside, Unlisted: true})
			host.Serve(t, serverPort)
			w.node.Serve(t, serverPort)
			w.pod.Serve(t, serverPort)
			to := at(inside, serverPort)
			all := slices.Concat(between(w.pod.Host, to), between(w.node.Host, to), between(w.Outside, to))
			all.expect(t, lab.Answered)

			w.start(t)
			all.expect(t, want)
			// Only new flows are dropped, so the host's own are answered.
			slices.Concat(between(host.Host, at(w.node.Addresses, serverPort)),
				between(host.Host, at(w.pod.Addresses, serverPort))).expect(t, lab.Answered)
			w.everyClient(w.web).expect(t, lab.Answered)
		})
	}
}
