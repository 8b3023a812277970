// Package chart renders the chart with Helm, and checks that the daemon takes the flags that come out.
package chart

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/sluice-proxy/sluice/pkg/cli"
	"github.com/sluice-proxy/sluice/test/lab"
)

func helm(t *testing.T, values string) (string, error) {
	cmd := lab.Command(t, "helm", "template", "sluice", "../../deploy/chart", "--namespace=kube-system", "--values=-")
	cmd.Stdin = strings.NewReader(values)
	output, err := cmd.CombinedOutput()
	return string(output), err
}

// render returns each object's text by its kind, and the pod.
func render(t *testing.T, values string) (map[string]string, corev1.PodSpec) {
	t.Helper()
	output, err := helm(t, values)
	if err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	objects := map[string]string{}
	for document := range strings.SplitSeq(output, "\n---\n") {
		var kind metav1.TypeMeta
		lab.Must(t, yaml.Unmarshal([]byte(document), &kind))
		objects[kind.Kind] = document
	}
	var daemonSet appsv1.DaemonSet
	lab.Must(t, yaml.UnmarshalStrict([]byte(objects["DaemonSet"]), &daemonSet))
	return objects, daemonSet.Spec.Template.Spec
}

func TestValuesBecomeFlags(t *testing.T) {
	const config = "--config=/var/lib/kube-proxy/config.conf"
	for values, want := range map[string][]string{
		"{}":                           {config},
		"podMonitor: {enabled: true}":  {config, "--metrics-address=$(NODE_IP)"},
		"dns: {search: off}":           {config, "--dns-search=off"},
		"apiServer: https://[fd00::1]": {},
		"{dns: null, metrics: null, kubeProxyConfig: null, bypass: null}": {config},
		"kubeProxyConfig: {name: kube-proxy-config, key: config}":         {"--config=/var/lib/kube-proxy-config/config"},
		"{apiServer: 'https://a:6443', podMonitor: {enabled: true}, clusterCIDRs: [10.0.0.0/8, 'fd00::/8']}": {
			"--cluster-cidr=10.0.0.0/8,fd00::/8", "--metrics-bind-address=$(NODE_IP)",
		},
		`{lane: direct, bypass: false, removeKubeProxyRules: true, metrics: {address: "[::]:9000", perService: true}, extraArgs: [-v=4],
		  dns: {search: shortcut, cache: false, allSuffixes: true, services: [a/b, "c/*"], defaultNamespace: shop}}`: {
			"--bypass=false", config, "--default-lane=direct", "--dns-all-suffixes=true", "--dns-cache=false",
			"--dns-default-namespace=shop",
			"--dns-search=shortcut", "--dns-services=a/b,c/*", "--metrics-address=[::]:9000", "--metrics-per-service=true",
			"--remove-kube-proxy-rules=true", "-v=4",
		},
	} {
		_, pod := render(t, strings.ReplaceAll(values, "\t", ""))
		args := pod.Containers[0].Args
		if diff := cmp.Diff(want, args[4:]); diff != "" {
			t.Errorf("%s (-want +got):\n%s", values, diff)
		}
		// This parses every flag, and then does nothing.
		if code := cli.Main(append([]string{"sluice"}, append(args, "--version")...)); code != 0 {
			t.Errorf("the daemon refuses %q", args)
		}
	}
}

func TestPlacementIsNarrowedAndNeverWidened(t *testing.T) {
	_, pod := render(t, `
nodeSelector: {pool: edge, kubernetes.io/os: windows}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions: [{key: zone, operator: Exists}]
        - matchFields: [{key: metadata.name, operator: In, values: [one]}]
  podAntiAffinity: {requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: host}]}`)
	if diff := cmp.Diff(map[string]string{"pool": "edge", "kubernetes.io/os": "linux"}, pod.NodeSelector); diff != "" {
		t.Error(diff)
	}
	enabled := corev1.NodeSelectorRequirement{Key: "sluice/enabled", Operator: "In", Values: []string{"true"}}
	want := []corev1.NodeSelectorTerm{
		{MatchExpressions: []corev1.NodeSelectorRequirement{{Key: "zone", Operator: "Exists"}, enabled}},
		{
			MatchExpressions: []corev1.NodeSelectorRequirement{enabled},
			MatchFields:      []corev1.NodeSelectorRequirement{{Key: "metadata.name", Operator: "In", Values: []string{"one"}}},
		},
	}
	terms := pod.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms
	if diff := cmp.Diff(want, terms); diff != "" || pod.Affinity.PodAntiAffinity == nil {
		t.Errorf("the affinity is %+v (-want +got):\n%s", pod.Affinity, diff)
	}
}

func TestExtrasAndMonitoring(t *testing.T) {
	digest := "sha256:" + strings.Repeat("a", 64)
	objects, pod := render(t, `
image: {digest: "`+digest+`"}
commonLabels: {team: network}
extraEnv: [{name: GOGC, value: "50"}]
extraVolumes: [{name: logs, emptyDir: {}}]
extraVolumeMounts: [{name: logs, mountPath: /logs}]
metrics: {address: "$(NODE_IP):9000"}
podMonitor: {enabled: true}
prometheusRule: {enabled: true}
dashboard: {enabled: true}`)
	c := pod.Containers[0]
	got := []string{
		c.Image, c.Env[len(c.Env)-1].Name, c.VolumeMounts[len(c.VolumeMounts)-1].MountPath,
		pod.Volumes[len(pod.Volumes)-1].Name,
	}
	if diff := cmp.Diff([]string{"localhost/sluice:dev@" + digest, "GOGC", "/logs", "logs"}, got); diff != "" {
		t.Error(diff)
	}
	if !strings.Contains(objects["PodMonitor"], "honorLabels: true") {
		t.Error("the PodMonitor would overwrite the label namespace")
	}
	for kind, want := range map[string]string{
		"ServiceAccount": "", "ClusterRole": "", "ClusterRoleBinding": "", "DaemonSet": "",
		"PodMonitor": "$1:9000", "PrometheusRule": "summary: sluice does not answer on {{ $labels.instance }}.",
		"ConfigMap": "sluice_service_flows_total",
	} {
		if !strings.Contains(objects[kind], "team: network") || !strings.Contains(objects[kind], want) {
			t.Errorf("the %s lacks the common label or %q:\n%s", kind, want, objects[kind])
		}
	}
}

func TestBadValuesAreNamed(t *testing.T) {
	for values, want := range map[string]string{
		"lane: fast": "lane", "image: {digest: latest}": "digest", "dns: {serach: retry}": "serach",
		"{podMonitor: {enabled: true}, metrics: {address: 127.0.0.1}}": "loopback",
	} {
		if output, err := helm(t, values); err == nil || !strings.Contains(output, want) {
			t.Errorf("%s gave %v, want an error about %s: %s", values, err, want, output)
		}
	}
}
