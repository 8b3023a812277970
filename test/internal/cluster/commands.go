package cluster

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/internal/netlab"
	"github.com/sluice-proxy/sluice/test/lab"
)

// Command prepares a program to run as the cluster's administrator.
func (c *Cluster) Command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.Env = append(os.Environ(), "HOME="+c.Dir, "KUBECONFIG="+c.Kubeconfig,
		fmt.Sprintf("SLUICE_TIMEOUT=%.0f", Patience.Seconds()))
	for name, value := range c.variables() {
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	cmd.WaitDelay = time.Second
	return cmd
}

// Spawn runs a program until the test ends, and fails the test if the program ends first.
func (c *Cluster) Spawn(t *testing.T, name string, ns *netlab.Namespace, args ...string) *netlab.Process {
	log, err := os.Create(filepath.Join(c.Dir, name+".log"))
	lab.Must(t, err)
	defer log.Close()
	cmd := c.Command(context.Background(), args...)
	cmd.Stdout, cmd.Stderr = log, log
	process, err := ns.Start(cmd)
	lab.Must(t, err)
	ended := make(chan struct{})
	go func() {
		err := process.Wait()
		if t.Context().Err() == nil {
			logs, _ := c.Try("sh", "-c", `tail -n 15 "$0"/*.log "$0"/node*/*.log || true`, c.Dir)
			t.Errorf("%s ended early: %v\n%s", name, err, logs)
		}
		close(ended)
	}()
	t.Cleanup(func() {
		process.Kill()
		<-ended
	})
	return process
}

// Try runs a program beside the control plane, and returns what it printed.
func (c *Cluster) Try(args ...string) (string, error) { return c.TryIn(c.Control, args...) }

// TryIn runs a program in a network namespace, and returns what it printed.
func (c *Cluster) TryIn(ns *netlab.Namespace, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*Patience)
	defer cancel()
	var stdout, stderr strings.Builder
	cmd := c.Command(ctx, args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := ns.Run(cmd)
	if err != nil {
		err = fmt.Errorf("%s: %w\n%s%s", strings.Join(args, " "), err, &stdout, &stderr)
	}
	return strings.TrimSpace(stdout.String()), err
}

// Run is a Try that must succeed.
func (c *Cluster) Run(t *testing.T, args ...string) string {
	t.Helper()
	output, err := c.Try(args...)
	lab.Must(t, err)
	return output
}

// Kubectl runs that program.
func (c *Cluster) Kubectl(t *testing.T, args ...string) string {
	t.Helper()
	return c.Run(t, append([]string{"kubectl"}, args...)...)
}

// Rollout waits for a Deployment or a DaemonSet.
func (c *Cluster) Rollout(t *testing.T, args ...string) {
	t.Helper()
	c.Kubectl(t, append([]string{"rollout", "status", "--timeout=" + Patience.String()}, args...)...)
}

func (c *Cluster) describeFailure(t *testing.T) {
	if !t.Failed() {
		return
	}
	for _, command := range []string{
		"kubectl get pods --all-namespaces --output=wide",
		"kubectl get events --all-namespaces --field-selector=type=Warning",
		"kubectl --namespace=kube-system logs --selector=app.kubernetes.io/name=sluice --prefix --tail=40",
	} {
		output, err := c.Try(strings.Fields(command)...)
		if err != nil {
			output = err.Error()
		}
		t.Logf("%s\n%s", command, output)
	}
}
