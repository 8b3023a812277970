package plugin

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/sluice-proxy/sluice/internal/golden"
	"github.com/sluice-proxy/sluice/pkg/internal/app/command"
)

// fakeCluster has five nodes. Three answer from files, one has a pod that keeps crashing, and one has no pod.
type fakeCluster struct {
	cluster
	dir          string
	commandLines chan []string
}

func podOn(node, name string, state corev1.ContainerState) corev1.Pod {
	return corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: corev1.PodSpec{NodeName: node},
		Status: corev1.PodStatus{ContainerStatuses: []corev1.ContainerStatus{{Name: containerName, State: state}}},
	}
}

func (fakeCluster) get(_ context.Context, _ string, _ url.Values, into runtime.Object) error {
	running := corev1.ContainerState{Running: new(corev1.ContainerStateRunning)}
	crashing := corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: "CrashLoopBackOff"}}
	switch list := into.(type) {
	case *corev1.NodeList:
		for _, name := range []string{"a", "b", "c", "d", "e"} {
			list.Items = append(list.Items, corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}})
		}
	case *corev1.PodList:
		list.Items = []corev1.Pod{
			podOn("a", "stalled-upgrade", crashing), podOn("a", "a", running), podOn("b", "b", running),
			podOn("c", "c", running), podOn("d", "d", crashing),
		}
	}
	return nil
}

// exec prints the line of answers.jsonl that has the pod's number.
func (c fakeCluster) exec(
	ctx context.Context, pod *corev1.Pod, command []string, in io.Reader, out, _ io.Writer,
) (int, error) {
	c.commandLines <- command
	answers, err := os.ReadFile(filepath.Join(c.dir, "answers.jsonl"))
	if err == nil {
		_, err = fmt.Fprintln(out, strings.Split(string(answers), "\n")[pod.Name[0]-'a'])
	}
	if in != nil {
		<-ctx.Done()
	}
	return 0, err
}

func (c fakeCluster) run(t *testing.T, commandLine string) (string, error) {
	root := (&options{files: new(clientcmd.ClientConfigLoadingRules), connect: func() (cluster, error) { return c, nil }}).root()
	var got strings.Builder
	root.SilenceErrors, root.SilenceUsage = true, true
	root.SetOut(&got)
	root.SetArgs(strings.Fields(commandLine))
	err := root.ExecuteContext(t.Context())
	return got.String(), err
}

func TestTheOnlyNodeIsNamedWhenItIsSilent(t *testing.T) {
	got, err := fakeCluster{}.run(t, "status --node d -o json")
	if !errors.Is(err, command.BadNews{}) || !strings.Contains(got, `"silent":[{"nodes":["d"]`) {
		t.Errorf("got %q, %v", got, err)
	}
}

// The nodes' answers go through the same types and tables as on a node, so this covers the text of those tools too.
// A node's own status differs, and has its golden file in the package inspect.
func TestOutput(t *testing.T) {
	for dir, c := range map[string]struct{ given, forwarded string }{
		"status":   {"status", "status --output=json --"},
		"doctor":   {"doctor", "doctor --output=json --"},
		"services": {"services shop/web", "services --output=json -- shop/web"},
		"list":     {"services --pod shop/", "services --output=json --pod=shop/ --"},
		"explain":  {"explain shop/web --protocol TCP", "explain --output=json --protocol=TCP -- shop/web"},
		"flows":    {"flows --port 80", "flows --output=json --port=80 --"},
		"failed":   {"flows --failed", "flows --output=json --failed=true --"},
		"top":      {"top --count 1 --rows 2", "top --output=json --until-input-ends --"},
	} {
		fake := fakeCluster{dir: filepath.Join("testdata", dir), commandLines: make(chan []string, 3)}
		got, err := fake.run(t, c.given)
		if !errors.Is(err, command.BadNews{}) {
			t.Fatalf("%s: got %v, want bad news of the silent nodes", c.given, err)
		}
		if forwarded := strings.Join(<-fake.commandLines, " "); forwarded != "sluice "+c.forwarded {
			t.Errorf("%s ran %q", c.given, forwarded)
		}
		golden.Compare(t, filepath.Join(fake.dir, "output.txt"), got)
	}
}
