package plugin

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/sluice-proxy/sluice/pkg/internal/app/command"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

const (
	containerName = "sluice"
	podSelector   = "app.kubernetes.io/name=sluice"
	// nodesAtOnce bounds the load on the API server.
	nodesAtOnce = 32
)

// fleet is the nodes that a command is for.
type fleet struct {
	cluster
	timeout time.Duration
	// members is in the order of their names.
	members []member
}

// member is a node, and the sluice pod to ask there. If pod is nil, absence says why.
type member struct {
	node    string
	pod     *corev1.Pod
	absence string
}

// Silence names nodes that gave no answer.
type Silence struct {
	Nodes []string `json:"nodes"`
	Error string   `json:"error"`
	// fromTool is true if the nodes were reached, and the error is the tool's own.
	fromTool bool
}

// toolError is the message of a tool that ran and failed.
type toolError string

func (e toolError) Error() string { return string(e) }

// chosenNodes lists the Linux nodes that the flags select.
func (o *options) chosenNodes(ctx context.Context, c cluster) ([]corev1.Node, error) {
	var list corev1.NodeList
	if err := c.get(ctx, "/api/v1/nodes", url.Values{"labelSelector": {o.selector}}, &list); err != nil {
		return nil, err
	}
	for _, name := range o.nodes {
		if !slices.ContainsFunc(list.Items, func(node corev1.Node) bool { return node.Name == name }) {
			return nil, fmt.Errorf("--node: there is no node %q", name)
		}
	}
	return slices.DeleteFunc(list.Items, func(node corev1.Node) bool {
		return node.Labels[corev1.LabelOSStable] == "windows" || len(o.nodes) > 0 && !slices.Contains(o.nodes, node.Name)
	}), nil
}

func (o *options) gather(ctx context.Context) (*fleet, error) {
	c, err := o.connect()
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, o.timeout)
	defer cancel()
	var pods corev1.PodList
	if err := c.get(ctx, "/api/v1/namespaces/"+o.namespace+"/pods", url.Values{"labelSelector": {podSelector}},
		&pods); err != nil {
		return nil, fmt.Errorf("list sluice's pods: %w", err)
	}
	if len(pods.Items) == 0 {
		return nil, fmt.Errorf("sluice has no pod in the namespace %s (see --namespace)", o.namespace)
	}
	best := bestPods(pods.Items)
	var names []string
	nodes, err := o.chosenNodes(ctx, c)
	for i := range nodes {
		names = append(names, nodes[i].Name)
	}
	// A caller who may not list nodes can still ask every pod. The report then cannot name the nodes that have no pod.
	if apierrors.IsForbidden(err) && o.selector == "" {
		names, err = o.nodes, nil
		if len(names) == 0 {
			names = slices.Collect(maps.Keys(best))
		}
	}
	if err == nil && len(names) == 0 {
		err = errors.New("no node matches")
	}
	f := &fleet{cluster: c, timeout: o.timeout}
	for _, name := range slices.Sorted(slices.Values(names)) {
		f.members = append(f.members, memberFor(name, best[name]))
	}
	return f, err
}

// bestPods picks one pod for each node. During an upgrade a node has two, and the tool must run in the one that serves,
// since another release may lay out the maps differently.
func bestPods(pods []corev1.Pod) map[string]*corev1.Pod {
	merit := func(pod *corev1.Pod) (merit int) {
		isReady := slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
			return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
		})
		for _, good := range [...]bool{isRunning(pod), isReady, pod.DeletionTimestamp == nil} {
			merit *= 2
			if good {
				merit++
			}
		}
		return merit
	}
	best := map[string]*corev1.Pod{}
	for i := range pods {
		if pod, rival := &pods[i], best[pods[i].Spec.NodeName]; pod.Spec.NodeName != "" &&
			(rival == nil || merit(pod) > merit(rival)) {
			best[pod.Spec.NodeName] = pod
		}
	}
	return best
}

func isRunning(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.ContainerStatuses, func(s corev1.ContainerStatus) bool {
		return s.Name == containerName && s.State.Running != nil
	})
}

// whyNotRunning gives the kubelet's word, such as CrashLoopBackOff.
func whyNotRunning(pod *corev1.Pod) string {
	for _, status := range pod.Status.ContainerStatuses {
		if waiting := status.State.Waiting; waiting != nil {
			return waiting.Reason
		}
	}
	return cmp.Or(pod.Status.Reason, string(pod.Status.Phase))
}

func memberFor(node string, pod *corev1.Pod) member {
	switch {
	case pod == nil:
		return member{node: node, absence: "sluice has no pod here"}
	case !isRunning(pod):
		return member{node: node, absence: "sluice's pod is not running: " + whyNotRunning(pod)}
	}
	return member{node: node, pod: pod}
}

// run runs a tool in the member's pod. Exit status 2 is not an error: the tool worked, and its report has bad news.
func (f *fleet) run(ctx context.Context, m member, commandLine []string, in io.Reader, out io.Writer) error {
	if m.pod == nil {
		return errors.New(m.absence)
	}
	var complaint lockedBuffer
	status, err := f.exec(ctx, m.pod, commandLine, in, out, &complaint)
	switch {
	case errors.Is(ctx.Err(), context.DeadlineExceeded):
		return fmt.Errorf("no answer within %s", f.timeout)
	case err != nil:
		// The pod's name is taken out, so that nodes with the same fault have the same message and are grouped.
		return errors.New(strings.ReplaceAll(err.Error(), m.pod.Name, "sluice"))
	case status != 0 && status != (command.BadNews{}).ExitCode():
		return toolError(cmp.Or(strings.TrimPrefix(strings.TrimSpace(complaint.String()), "sluice: "),
			fmt.Sprint("exit status ", status)))
	}
	return nil
}

// lockedBuffer is for output that a cancelled command may still be writing.
type lockedBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *lockedBuffer) Write(text []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(text)
}

func (b *lockedBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

// answer is what one node said.
type answer[T any] struct {
	node   string
	report T
}

// ask runs a tool on every member, and reads the JSON that it prints.
func ask[T any](ctx context.Context, f *fleet, commandLine []string) ([]answer[T], []Silence) {
	reports, errs := make([]T, len(f.members)), make([]error, len(f.members))
	var asking errgroup.Group
	asking.SetLimit(nodesAtOnce)
	for i, m := range f.members {
		asking.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, f.timeout)
			defer cancel()
			var out lockedBuffer
			errs[i] = f.run(ctx, m, commandLine, nil, &out)
			if errs[i] == nil {
				errs[i] = json.Unmarshal(out.text.Bytes(), &reports[i])
			}
			return nil
		})
	}
	_ = asking.Wait()
	var answers []answer[T]
	silences := []Silence{}
	for i, m := range f.members {
		if errs[i] != nil {
			silences = addSilence(silences, m.node, errs[i])
		} else {
			answers = append(answers, answer[T]{m.node, reports[i]})
		}
	}
	return answers, silences
}

func addSilence(silences []Silence, node string, err error) []Silence {
	at := slices.IndexFunc(silences, func(s Silence) bool { return s.Error == err.Error() })
	if at < 0 {
		return append(silences, Silence{Nodes: []string{node}, Error: err.Error(), fromTool: errors.As(err, new(toolError))})
	}
	silences[at].Nodes = append(silences[at].Nodes, node)
	return silences
}

func nodesText(nodes []string) string {
	const shown = 6
	return report.Abridge(nodes, shown)
}

func writeSilences(t *report.Table, silences []Silence) {
	for _, silence := range silences {
		t.Row("No answer from " + nodesText(silence.Nodes) + ": " + silence.Error)
	}
}
