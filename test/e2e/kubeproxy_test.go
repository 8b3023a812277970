package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice-proxy/sluice/test/lab"
)

func TestWhatKubeProxyLeavesAlone(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{})
	client, server := l.Node1.AddPod(t, "client"), l.Node1.AddPod(t, "web-0").Serve(t, 8080)
	external, labelled := l.Service("external", server).WithExternalIPs(), l.Service("labelled", server)
	labelled.Labels[corev1.IsHeadlessService] = ""
	l.Apply(t, external, labelled)
	daemon := l.Node1.StartSluice(t, "--feature-gates=AllowServiceExternalIPs=false", "--v=3")
	for _, family := range lab.Families {
		expectOutcome(t, client.Host, lab.TCP, external.ClusterIP(family), lab.Answered)
		expectOutcome(t, client.Host, lab.TCP, external.ExternalIP(family), lab.Dropped)
		expectOutcome(t, client.Host, lab.TCP, labelled.ClusterIP(family), lab.Dropped)
	}
	if log := daemon.Log(); strings.Contains(log, client.IPv4.String()) || strings.Contains(log, "no effect") {
		t.Errorf("at -v=3 the log names a flow, or calls the gate idle:\n%s", log)
	}
}

func TestAHealthCheckAnswersInTheOtherFamily(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{})
	server := l.Node1.AddPod(t, "web-0").Serve(t, 8080)
	for i, family := range lab.Families {
		web := l.Service(fmt.Sprint("web-", i), server).WithLoadBalancer().WithExternalLocal()
		lab.KeepFamily(&web.Spec, family)
		web.Spec.HealthCheckNodePort = int32(32000 + i)
		l.Apply(t, web)
	}
	l.Node1.StartSluice(t)
	for port := 32000; port < 32002; port++ {
		for _, family := range lab.Families {
			url := "http://" + l.Node1.At(family, port).String()
			if response, err := l.Outside.Get(url); response.Status != http.StatusOK ||
				!strings.Contains(response.Body, `"localEndpoints": 1`) {
				t.Errorf("%s gave %+v: %v", url, response, err)
			}
		}
	}
}

func TestKubeProxysPagesAndMetrics(t *testing.T) {
	t.Parallel()
	l, web := nodePortLab(t)
	to := web.NodePort(lab.Loopback.IPv4)
	l.Node1.StartSluice(t).Kill()
	expectOutcome(t, l.Node1.Host, lab.TCP, to, lab.Refused)
	l.Node1.StartSluice(t, "--udp-idle-timeout=77s")
	l.Node1.Ask(t, lab.TCP, to)
	const upstream = "kubeproxy_nftables_localhost_nodeport_"
	l.Node1.AwaitMetric(t, 2, upstream+"listeners", "ip_family=IPv6")
	expectMetric(t, l.Node1, 1, upstream+"rejected_packets_total", "ip_family=IPv4", "protocol=TCP")
	expectMetric(t, l.Node1, 1, "kubeproxy_iptables_localhost_nodeports_accepted_packets_total")
	expectMetric(t, l.Node1, 1, "kubernetes_build_info", "major=1", "compiler=gc")
	holder, err := l.Node1.ListenTCP(to)
	lab.Must(t, err)
	defer holder.Close()
	l.Node1.AwaitMetric(t, 1, upstream+"listener_creation_failures_total", "ip_family=IPv4")

	for _, page := range []struct{ path, accept, want string }{
		{"/healthz", "*/*", "ok"},
		{"/metrics/slis", "*/*", `kubernetes_healthchecks_total{name="ping",status="success",type="healthz"} 1`},
		{"/statusz", "*/*", "Paths: /configz /flagz"},
		{
			"/statusz", "application/json;v=v1beta1;g=config.k8s.io;as=Statusz",
			`{"kind":"Statusz","apiVersion":"config.k8s.io/v1beta1"`,
		},
		{"/flagz", "*/*", "\nudp-idle-timeout=1m17s\n"},
		{"/flagz", "application/json;v=v1alpha1;g=config.k8s.io;as=Flagz", `"udp-idle-timeout":"1m17s"`},
	} {
		if got := l.Node1.Exec(t, "curl", "-fsS", "-H", "Accept: "+page.accept,
			lab.MetricsURL+page.path); !strings.Contains(got, page.want) {
			t.Errorf("%s as %s lacks %q:\n%s", page.path, page.accept, page.want, got)
		}
	}
}
