package lab

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// outsideZone stands for the rest of the world.
const outsideZone = `$TTL 60
.                  SOA   ns.example.com. admin.example.com. 1 60 60 60 60
www.example.com.   A     203.0.113.1
www.example.com.   AAAA  2001:db8:f::1
four.example.com.  A     203.0.113.4
six.example.com.   AAAA  2001:db8:f::6
alias.example.com. CNAME www.example.com.
wiki.corp.example. A     203.0.113.9
`

// StartCoreDNS runs the real CoreDNS in the pod, for cluster.local from the API
// server and for a few names under example.com.
func (p *Pod) StartCoreDNS(t TB) Endpoint {
	t.Helper()
	dir, err := os.MkdirTemp(p.lab.Dir, "coredns")
	Must(t, err)
	zone, corefile := filepath.Join(dir, "zone"), filepath.Join(dir, "Corefile")
	Must(t, os.WriteFile(zone, []byte(outsideZone), 0o600))
	Must(t, os.WriteFile(corefile,
		fmt.Appendf(nil, "cluster.local {\nkubernetes {\nkubeconfig %s %s\n}\n}\n. {\nfile %s\n}\n",
			p.lab.API.Kubeconfig(AdminUser), KubeContext, zone), 0o600))
	p.Spawn(t, "coredns", "-conf", corefile)
	Eventually(t, "CoreDNS to know the cluster", func() error {
		answer := p.TryExec(t, nil, "dig", "+short", "+tries=1", "+time=1", "@127.0.0.1",
			"kubernetes.default.svc.cluster.local")
		if !strings.HasPrefix(answer.Stdout, ServiceNetwork.Nth(1).IPv4.String()) {
			return fmt.Errorf("dig: %s", answer)
		}
		return nil
	})
	return p.Endpoint(53)
}

// DNSService builds the cluster's DNS Service. Nothing is applied yet.
func (l *Lab) DNSService(backends ...Backend) *Service {
	s := l.Service("kube-dns", backends...)
	s.Namespace = metav1.NamespaceSystem
	s.Spec.Ports = []corev1.ServicePort{{Name: "dns", Protocol: UDP, Port: 53}, {Name: "dns-tcp", Protocol: TCP, Port: 53}}
	return s
}
