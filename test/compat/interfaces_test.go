package compat

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice-proxy/sluice/test/lab"
)

const healthCheckNodePort = 32000

func TestMetricsRoutesAndJSON(t *testing.T) {
	t.Parallel()
	then, now := newShowcase(t, released), newShowcase(t, today)
	for name, observe := range map[string]func(*showcase, *testing.T) facts{
		"metrics.txt": (*showcase).metrics,
		"routes.txt":  (*showcase).routes,
		"json.txt":    (*showcase).reports,
	} {
		t.Run(name, func(t *testing.T) {
			expectOfRelease(t, name, observe(then, t).sorted())
			expectOfToday(t, name, observe(now, t).sorted())
		})
	}
}

// showcase is a node on which enough has happened for the optional metrics and JSON fields to appear.
type showcase struct {
	*lab.Lab
	build       build
	client      *lab.Pod
	web, empty  *lab.Service
	probeSocket string
}

func newShowcase(t *testing.T, b build) *showcase {
	s := &showcase{Lab: lab.New(t, lab.Options{}), build: b}
	s.client, s.probeSocket = s.Node1.AddPod(t, "client"), filepath.Join(s.Dir, "probe.sock")
	local, remote := s.Node1.AddPod(t, "local").Serve(t, 8080), s.Node2.AddPod(t, "remote").Serve(t, 8080)

	s.web, s.empty = s.Service("web", local, remote).WithNodePort(), s.Service("empty")
	balanced := s.Service("balanced", local).WithLoadBalancer().WithExternalLocal()
	balanced.Spec.HealthCheckNodePort = healthCheckNodePort
	dns := s.Service("dns", remote).WithLane("direct")
	dns.Namespace, dns.Spec.Ports = "kube-system", []corev1.ServicePort{{Name: "dns", Protocol: lab.UDP, Port: 53}}
	s.Apply(t, s.web, s.empty, balanced, dns,
		s.Service("elsewhere", remote).WithInternalLocal(), s.Service("misspelt", remote).WithLane("no-such-lane"))

	s.loseAFlow(t)
	b.start(t, s.Node1, "--metrics-per-service", "--profiling", "--probe-socket="+s.probeSocket,
		"--instance=showcase", "--dns-default-namespace=default")
	for _, family := range lab.Families {
		for _, protocol := range lab.Protocols {
			s.client.Open(t, protocol, s.web.ClusterIP(family))
		}
		s.Node1.Open(t, lab.TCP, s.web.NodePort(lab.Loopback.IP(family)))
		s.client.AwaitOutcome(t, lab.TCP, s.empty.ClusterIP(family), lab.Refused)
	}
	return s
}

// loseAFlow leaves a flow in maps that claim a format far in the future, which the next daemon cannot carry over.
func (s *showcase) loseAFlow(t *testing.T) {
	daemon := s.build.start(t, s.Node1, "--default-lane=direct")
	s.client.Open(t, lab.TCP, s.web.ClusterIP(lab.IPv4))
	daemon.Kill()

	link := currentMaps(t, s.Node1)
	name, err := os.Readlink(link)
	lab.Must(t, err)
	sequence, _, _ := strings.Cut(name, "-")
	dir, later := filepath.Dir(link), sequence+"-v999"
	lab.Must(t, os.Rename(filepath.Join(dir, name), filepath.Join(dir, later)))
	lab.Must(t, os.Remove(link))
	lab.Must(t, os.Symlink(later, link))
}

var (
	metricType  = regexp.MustCompile(`^# TYPE (\S+) (\S+)`)
	metricLabel = regexp.MustCompile(`(\w+)="([^"]*)"`)
	// The values of these labels are no promise: they name the build, the user's Services or the format's maps.
	openLabels = []string{"version", "commit", "namespace", "service", "map", "le"}
)

// metrics leaves out those of the Go runtime and the process, which change with the toolchain.
func (s *showcase) metrics(t *testing.T) (seen facts) {
	var name string
	for _, line := range s.Node1.Metrics(t) {
		declared := metricType.FindStringSubmatch(line)
		if declared != nil {
			name = declared[1]
		}
		switch {
		case strings.HasPrefix(name, "go_"), strings.HasPrefix(name, "process_"):
		case declared != nil:
			seen.add("%s %s", name, declared[2])
		case !strings.HasPrefix(line, "#"):
			for _, label := range metricLabel.FindAllStringSubmatch(line, -1) {
				if slices.Contains(openLabels, label[1]) {
					seen.add("%s{%s}", name, label[1])
				} else {
					seen.add("%s{%s}", name, label[0])
				}
			}
		}
	}
	return seen
}

func (s *showcase) routes(t *testing.T) (seen facts) {
	overTCP := func(url string) func(string) (lab.Response, error) {
		return func(route string) (lab.Response, error) { return s.Node1.Get(url + route) }
	}
	overSocket := func(path string) func(string) (lab.Response, error) {
		return func(route string) (lab.Response, error) { return getFromSocket(path, route) }
	}
	healthCheckURL := fmt.Sprint("http://", s.Node1.At(lab.IPv4, healthCheckNodePort))
	for _, server := range []struct {
		name   string
		get    func(route string) (lab.Response, error)
		routes []string
	}{
		{"health", overTCP(lab.HealthURL), []string{"/healthz", "/livez", "/readyz"}},
		{"metrics", overTCP(lab.MetricsURL), []string{
			"/metrics", "/healthz", "/proxyMode", "/configz", "/debug/pprof/", "/debug/pprof/symbol",
			"/debug/pprof/profile?seconds=1", "/debug/pprof/trace?seconds=0.01",
		}},
		{"healthCheckNodePort", overTCP(healthCheckURL), []string{"/healthz"}},
		{"control socket", overSocket(controlSocket(s.Node1)), []string{
			"/v1/status", "/v1/endpoints", "/v1/lost-flows",
		}},
		{"probe socket", overSocket(s.probeSocket), []string{"/ready", "/live"}},
	} {
		for _, route := range server.routes {
			response, err := server.get(route)
			lab.Must(t, err)
			mediaType, _, _ := strings.Cut(response.Header.Get("Content-Type"), ";")
			seen.add("%s: GET %s %d %s", server.name, route, response.Status, mediaType)
		}
	}
	return seen
}

func (s *showcase) reports(t *testing.T) (seen facts) {
	for _, command := range []string{"status", "services", "flows", "flows --failed", "flows --lost", "doctor"} {
		seen.addShape(t, command, s.build.report(t, s.Node1, strings.Fields(command)...))
	}
	for _, service := range []*lab.Service{s.web, s.empty} {
		to, from := service.ClusterIP(lab.IPv4).String(), "--from="+s.client.IPv4.String()
		seen.addShape(t, "explain", s.build.report(t, s.Node1, "explain", to, from))
	}
	// Only a check that fails has a fix, and a plain directory is no BPF file system.
	failing := s.build.runForJSON(t, s.Node2, "doctor", "--state-dir="+s.Node2.StateDir, "--bpffs="+s.Dir)
	seen.addShape(t, "doctor", failing)
	seen.addShape(t, "version", s.build.runForJSON(t, s.Node1, "version"))
	return seen
}
