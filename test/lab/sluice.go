package lab

import (
	"encoding/json"
	"slices"
	"strings"
)

// Where a proxy serves its health and its metrics, as seen from its node.
const (
	HealthURL  = "http://127.0.0.1:10256"
	MetricsURL = "http://127.0.0.1:10249"
)

// Sluice is one run of the daemon.
type Sluice struct {
	*Process
	Node  *Node
	flags []string
}

// StartSluice runs the daemon on every node, and waits until all are ready.
func (l *Lab) StartSluice(t TB, flags ...string) []*Sluice {
	t.Helper()
	var daemons []*Sluice
	for _, node := range l.Nodes {
		daemons = append(daemons, node.LaunchSluice(t, flags...))
	}
	for _, daemon := range daemons {
		daemon.AwaitReady(t)
	}
	return daemons
}

// StartSluice runs the daemon, and waits until it serves what has been applied.
// Write each flag as --name=value; it replaces the lab's flag of that name.
func (n *Node) StartSluice(t TB, flags ...string) *Sluice {
	t.Helper()
	s := n.LaunchSluice(t, flags...)
	s.AwaitReady(t)
	return s
}

// LaunchSluice is StartSluice without the wait: for a daemon that should fail,
// or a second one that takes the node over.
func (n *Node) LaunchSluice(t TB, flags ...string) *Sluice {
	t.Helper()
	// Tests that share a few CPUs keep a daemon waiting, and it would send their flows direct.
	p := n.Spawn(t, Binary(t), n.SluiceArgs(override([]string{"--relay-max-delay=1m"}, flags)...)...)
	n.addProxy(p)
	return &Sluice{Process: p, Node: n, flags: flags}
}

// SluiceArgs returns the arguments that any release needs in the lab, from "run" on.
func (n *Node) SluiceArgs(flags ...string) []string {
	source := "--manifests=" + n.lab.Manifests
	if n.lab.API != nil {
		source = "--kubeconfig=" + n.lab.API.Kubeconfig(SluiceUser)
	}
	defaults := append(n.proxyFlags(), source, "--state-dir="+n.StateDir, "--bpffs="+n.BPFFS, "--resolv-conf=/dev/null")
	return append([]string{"run"}, override(defaults, flags)...)
}

// proxyFlags are those that sluice and kube-proxy share.
func (n *Node) proxyFlags() []string {
	return []string{
		"--hostname-override=" + n.Name(),
		"--cluster-cidr=" + PodNetwork.String(),
		"--conntrack-max-per-core=0", // that limit belongs to the whole machine
		"--oom-score-adj=0",
		"--v=2",
	}
}

// override returns flags, after the defaults that they do not name.
func override(defaults, flags []string) []string {
	name := func(flag string) string {
		name, _, _ := strings.Cut(strings.TrimLeft(flag, "-"), "=")
		return name
	}
	kept := slices.DeleteFunc(defaults, func(standard string) bool {
		return slices.ContainsFunc(flags, func(flag string) bool { return name(flag) == name(standard) })
	})
	return append(kept, flags...)
}

func (n *Node) addProxy(p *Process) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.proxies = append(n.proxies, p)
}

func (n *Node) proxied() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.ContainsFunc(n.proxies, func(p *Process) bool { return !p.Exited() })
}

// AwaitReady waits for /readyz on the node. While an older daemon runs there,
// that one may be answering.
func (s *Sluice) AwaitReady(t TB) {
	t.Helper()
	s.await(t, "to be ready", func() error {
		_, err := succeeded(s.Node.Get(HealthURL + "/readyz"))
		return err
	})
}

// Restart stops the daemon, unless it has exited, and starts one with the same flags.
func (s *Sluice) Restart(t TB) *Sluice {
	t.Helper()
	if !s.Exited() {
		s.Stop(t)
	}
	return s.Node.StartSluice(t, s.flags...)
}

// CLI runs a subcommand of sluice, such as status or cleanup, against the node's state.
func (n *Node) CLI(t TB, args ...string) Result {
	t.Helper()
	return n.TryExec(t, nil, Binary(t), slices.Concat(args, []string{"--state-dir=" + n.StateDir, "--bpffs=" + n.BPFFS})...)
}

// Inspect runs a subcommand with -o json on a node, and decodes what it prints.
// It leaves the exit status aside, which may only repeat a verdict.
func Inspect[T any](t TB, n *Node, args ...string) T {
	t.Helper()
	var value T
	result := n.CLI(t, slices.Concat(args, []string{"-o", "json"})...)
	if err := json.Unmarshal([]byte(result.Stdout), &value); err != nil {
		t.Fatalf("sluice %s on %s: %v: %s", strings.Join(args, " "), n.Name(), err, result)
	}
	return value
}
