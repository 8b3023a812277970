package manifests

import (
	"context"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"

	"github.com/sluice-proxy/sluice/pkg/internal/cluster/object"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/source"
)

const webYAML = `apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  clusterIP: 10.96.0.80
  ports:
    - port: 80
`

const webJSON = `{"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}, "spec": {"clusterIP": "10.96.0.80", "ports": [{"port": 80}]}}`

const sliceYAML = `apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: web, labels: {kubernetes.io/service-name: web}}
addressType: IPv4
ports: [{port: 8080}]
endpoints:
  - addresses: [10.244.0.2]
`

func named(text, name string) string { return strings.ReplaceAll(text, "web", name) }

func parsed(text string) *manifest {
	m := &manifest{path: "file"}
	m.parse([]byte(text), "node")
	return m
}

func (m *manifest) names() string {
	var names []string
	for id := range m.items {
		names = append(names, id.key.Namespace+"/"+id.key.Name)
	}
	return strings.Join(slices.Sorted(slices.Values(names)), " ")
}

func TestFilesWorkAsPeopleSaveThem(t *testing.T) {
	two := webYAML + "---\n" + named(webYAML, "db")
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(two)
	for name, text := range map[string]string{
		"documents":       two,
		"CRLF":            strings.ReplaceAll(two, "\n", "\r\n"),
		"CR":              strings.ReplaceAll(two, "\n", "\r"),
		"BOM":             "\ufeff" + two,
		"UTF-16":          utf16,
		"empty documents": "---\n# nothing\n--- # here\n" + webYAML + "...\n---\n\n---\n" + named(webYAML, "db") + "---",
		"a directive":     "%YAML 1.1\n---\n" + two,
		"other kinds": two + "---\napiVersion: apps/v1\nkind: Deployment\nmetadata: {name: x}\n---\napiVersion: " +
			"serving.knative.dev/v1\nkind: Service\n",
		"JSON stream":   webJSON + "\n" + named(webJSON, "db"),
		"JSON and YAML": webJSON + "\n---\n" + named(webYAML, "db"),
		"List":          `{"apiVersion": "v1", "kind": "List", "items": [` + webJSON + "," + named(webJSON, "db") + "]}",
		"ServiceList": `{"apiVersion": "v1", "kind": "ServiceList", "items": [` +
			strings.ReplaceAll(webJSON+","+named(webJSON, "db"), `"apiVersion": "v1", "kind": "Service", `, "") + "]}",
	} {
		if m := parsed(text); m.names() != "default/db default/web" || len(m.errors) > 0 {
			t.Errorf("%s: got %q and %q", name, m.names(), m.errors)
		}
	}
}

func TestFaultsNameTheirLineAndCause(t *testing.T) {
	// The faulty document starts on line 10, after one that must still be served.
	for want, text := range map[string]string{
		"file:11: mapping values are not allowed":  "kind: Service\n  spec: x\n",
		"file:10: this is not a Kubernetes object": "just: words\n",
		`file:17: Service "default/web": spec.ports.port cannot be`: strings.Replace(webYAML, "port: 80",
			"port: http", 1),
		`file:17: Service "default/web": spec.ports[0].port is "7000`: strings.Replace(webYAML, "port: 80",
			"port: 70000", 1),
		`file:15: Service "default/web": spec.clusterIP is "127.0.0.`: strings.Replace(webYAML, "10.96.0.80",
			"127.0.0.1", 1),
		`file:14: Service "default/web": it is not served until you `: strings.Replace(webYAML, "clusterIP: 10.96.0.80",
			"selector: {}", 1),
		`file:18: Service "default/web": unknown field "spec.typo"`:  webYAML + "  typo: NodePort\n",
		`file:13: Service "default/We\nb": metadata.name is "We\nb"`: strings.Replace(webYAML, "web", `"We\nb"`, 1),
		`file:16: EndpointSlice "default/web": endpoints[0].addresse`: strings.Replace(sliceYAML, "10.244.0.2",
			"169.254.169.254", 1),
		`file:10: EndpointSlice "default/web": addressType is ""`: strings.Replace(sliceYAML, "addressType: IPv4\n",
			"", 1),
		`file:11: there is no kind "service"`:                     strings.Replace(webYAML, "Service", "service", 1),
		`file:11: there is no kind "Service" in apiVersion "V1"`:  strings.Replace(webYAML, "v1", "V1", 1),
		"file:10: Endpoints are not read: write an EndpointSlice": "apiVersion: v1\nkind: Endpoints\n",
	} {
		m := parsed(named(webYAML, "good") + "---\n" + text)
		if len(m.errors) != 1 || !strings.HasPrefix(m.errors[0], want) || !strings.Contains(m.names(), "default/good") {
			t.Errorf("got %q and %q, want %q", m.names(), m.errors, want)
		}
	}
}

func TestAnUnnamedSlicePortMatchesAnUnnamedServicePort(t *testing.T) {
	var changes source.Changes
	for _, item := range parsed(sliceYAML).items {
		item.record(&changes, true)
	}
	if ports := changes.Slices.Items[object.Key{Namespace: "default", Name: "web"}].Ports; len(ports) != 1 ||
		ports[0].Port != 8080 {
		t.Errorf("the slice has ports %+v", ports)
	}
}

func FuzzManifest(f *testing.F) {
	for _, seed := range []string{webYAML, webJSON + webJSON, sliceYAML + "---\n" + webYAML, "---\n...\n",
		"kind: List\napiVersion: v1\nitems: [1, null, {}]", "&a [*a]"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		m := parsed(named(webYAML, "kept"))
		m.parse([]byte(text), "node")
		if fresh := parsed(text); !fresh.whole && !strings.Contains(m.names(), "default/kept") {
			t.Errorf("a file with the faults %q lost an object", m.errors)
		}
	})
}

// follower keeps what a source has said.
type follower struct {
	t         *testing.T
	inbox     *source.Inbox
	services  map[string]string
	condition source.Condition
}

func newFollower(t *testing.T, path string) *follower {
	files, err := New(path, "node", slog.New(slog.DiscardHandler))
	if err != nil {
		t.Fatal(err)
	}
	f := &follower{t: t, inbox: source.NewInbox(func() {}), services: map[string]string{}}
	ctx, stop := context.WithCancel(t.Context())
	done := make(chan struct{})
	go func() { files.Run(ctx, f.inbox); close(done) }()
	t.Cleanup(func() { stop(); <-done })
	return f
}

func (f *follower) await(want map[string]string, errors int, partial bool) {
	f.t.Helper()
	for deadline := time.Now().Add(30 * time.Second); time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
		changes := f.inbox.Take()
		for key, service := range changes.Services.Items {
			delete(f.services, key.Name)
			if service != nil {
				f.services[key.Name] = service.ClusterIPs[0].String()
			}
		}
		f.condition = changes.Condition
		if maps.Equal(f.services, want) && len(f.condition.Errors) == errors && f.condition.Partial == partial {
			return
		}
	}
	f.t.Fatalf("the source says %v and %+v, want %v", f.services, f.condition, want)
}

func TestADirectoryIsFollowed(t *testing.T) {
	dir := t.TempDir()
	check := func(err error) {
		if err != nil {
			t.Fatal(err)
		}
	}
	write := func(name, text string) { check(os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600)) }
	write("a.yaml", webYAML)
	write("broken.yml", "{")
	write(".a.yaml.swp", "{")
	f := newFollower(t, dir)
	f.await(map[string]string{"web": "10.96.0.80"}, 1, true)

	write("broken.yml", named(webYAML, "db"))
	write("z.json", strings.Replace(webJSON, "0.80", "0.81", 1))
	f.await(map[string]string{"web": "10.96.0.81", "db": "10.96.0.80"}, 0, false)

	write("broken.yml", "{")
	check(os.Remove(filepath.Join(dir, "z.json")))
	f.await(map[string]string{"web": "10.96.0.80", "db": "10.96.0.80"}, 1, false)

	write("broken.yml", "")
	f.await(map[string]string{"web": "10.96.0.80"}, 0, false)
}
