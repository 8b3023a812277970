//go:build kubelet

package kubelet

import (
	"context"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/internal/netlab"
	"github.com/sluice-proxy/sluice/test/lab"
)

var (
	imageArchive = flag.String("image", "../../dist/sluice-image.tar", "the archive that `make image` wrote")
	proxyMode    = flag.String("proxy-mode", "iptables", "the mode of the kube-proxy that sluice replaces")
)

// patience bounds every wait. It is long because only a failure waits it out.
const patience = 2 * time.Minute

func TestMain(m *testing.M) { lab.Main(m) }

// cluster is a control plane and one node, which kube-proxy serves at first.
type cluster struct {
	dir           string
	control, node *netlab.Namespace
	// root is the node's file system, as its kubelet sees it.
	root string
	// client is inside an ordinary pod.
	client *lab.Host
}

func startCluster(t *testing.T) *cluster {
	c := &cluster{dir: t.TempDir()}
	c.connect(t)
	c.configure(t)
	c.start(t, "control-plane", c.control, "unshare", "--pid", "--fork", "--kill-child", "./control-plane.sh", c.dir)
	c.run(t, "./images.sh", filepath.Join(c.dir, "images"))
	c.run(t, "cp", *imageArchive, filepath.Join(c.dir, "images"))
	lab.Within(t, patience, "the control plane", func() error {
		_, err := os.Stat(filepath.Join(c.dir, "ready"))
		return err
	})

	// If the test dies, the script must still get to remove its cgroups.
	c.start(t, "node", c.node, "setpriv", "--pdeathsig", "TERM", "./node.sh", c.dir)
	t.Cleanup(func() { c.describeFailure(t) })
	c.kubectl(t, "wait", "node/node1", "--for=create", "--timeout="+patience.String())
	pid, err := os.ReadFile(filepath.Join(c.dir, "pid"))
	lab.Must(t, err)
	c.root = filepath.Join("/proc", strings.TrimSpace(string(pid)), "root")

	c.kubectl(t, "apply", "--filename=testdata/workloads.yaml")
	c.rollout(t, "--namespace=kube-system", "deployment/coredns")
	c.kubectl(t, "wait", "pod/echo", "pod/load", "--for=condition=Ready", "--timeout="+patience.String())
	c.client = c.enter(t, "load")
	c.enter(t, "echo").Serve(t, 7007)
	c.awaitServices(t)
	return c
}

func (c *cluster) connect(t *testing.T) {
	end := func(name string, host int) netlab.End {
		ns, err := netlab.New(name)
		lab.Must(t, err)
		t.Cleanup(ns.Close)
		return netlab.End{In: ns, Name: "eth0", Addresses: []netip.Prefix{
			netip.MustParsePrefix(fmt.Sprintf("192.168.56.%d/24", host)),
			netip.MustParsePrefix(fmt.Sprintf("fd00:56::%d/64", host)),
		}}
	}
	control, node := end("control", 10), end("node1", 11)
	lab.Must(t, netlab.Connect(control, node, 0))
	c.control, c.node = control.In, node.In
	lab.Must(t, c.node.Forward())
	// Without a NAT rule in a family, the kernel would stop translating kube-proxy's connections there.
	lab.Must(t, c.node.Masquerade(netip.MustParsePrefix("10.244.0.0/16"), netip.MustParsePrefix("fd00:244:1::/56")))
	for i := range node.Addresses {
		gateway, peer := control.Addresses[i].Addr(), node.Addresses[i].Addr()
		lab.Must(t, c.node.SetRoutes(netlab.Route{To: netlab.Everywhere(gateway), Via: gateway}))
		// kubeadm wants a default route.
		lab.Must(t, c.control.SetRoutes(netlab.Route{To: netlab.Everywhere(peer), Via: peer}))
	}
}

func (c *cluster) configure(t *testing.T) {
	plugin, err := exec.LookPath("host-local")
	lab.Must(t, err)
	variables := map[string]string{
		"DIR":                c.dir,
		"CNI_PATH":           filepath.Dir(plugin),
		"PROXY_MODE":         *proxyMode,
		"KUBERNETES_VERSION": c.run(t, "kubeadm", "version", "--output=short"),
	}
	for _, name := range []string{"kubeadm.yaml", "kubelet.yaml", "containerd.toml"} {
		template, err := os.ReadFile(filepath.Join("testdata", name))
		lab.Must(t, err)
		text := os.Expand(string(template), func(variable string) string { return variables[variable] })
		lab.Must(t, os.WriteFile(filepath.Join(c.dir, name), []byte(text), 0o600))
	}
}

func (c *cluster) command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.Env = append(os.Environ(), "HOME="+c.dir, "KUBECONFIG="+filepath.Join(c.dir, "super-admin.conf"),
		fmt.Sprintf("SLUICE_TIMEOUT=%.0f", patience.Seconds()))
	cmd.WaitDelay = time.Second
	return cmd
}

// start runs a script until the test ends.
func (c *cluster) start(t *testing.T, name string, ns *netlab.Namespace, args ...string) {
	log, err := os.Create(filepath.Join(c.dir, name+".log"))
	lab.Must(t, err)
	defer log.Close()
	cmd := c.command(context.Background(), args...)
	cmd.Stdout, cmd.Stderr = log, log
	process, err := ns.Start(cmd)
	lab.Must(t, err)
	t.Cleanup(func() {
		if process.Exited() {
			logs, _ := c.try("sh", "-c", `tail -n 15 "$0"/*.log`, c.dir)
			t.Errorf("the %s ended early: %v\n%s", name, process.Wait(), logs)
		}
		if ns == c.node {
			_ = process.Terminate(patience)
		}
		process.Kill()
	})
}

// try runs a program beside the control plane, as its administrator, and returns what it printed.
func (c *cluster) try(args ...string) (string, error) { return c.tryIn(c.control, args...) }

func (c *cluster) tryIn(ns *netlab.Namespace, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*patience)
	defer cancel()
	var stdout, stderr strings.Builder
	cmd := c.command(ctx, args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := ns.Run(cmd)
	if err != nil {
		err = fmt.Errorf("%s: %w\n%s%s", strings.Join(args, " "), err, &stdout, &stderr)
	}
	return strings.TrimSpace(stdout.String()), err
}

func (c *cluster) run(t *testing.T, args ...string) string {
	t.Helper()
	output, err := c.try(args...)
	lab.Must(t, err)
	return output
}

func (c *cluster) kubectl(t *testing.T, args ...string) string {
	t.Helper()
	return c.run(t, append([]string{"kubectl"}, args...)...)
}

func (c *cluster) rollout(t *testing.T, args ...string) {
	t.Helper()
	c.kubectl(t, append([]string{"rollout", "status", "--timeout=" + patience.String()}, args...)...)
}

func (c *cluster) describeFailure(t *testing.T) {
	if !t.Failed() {
		return
	}
	for _, command := range []string{
		"kubectl get pods --all-namespaces --output=wide",
		"kubectl get events --all-namespaces --field-selector=type=Warning",
		"kubectl --namespace=kube-system logs --selector=app.kubernetes.io/name=sluice --prefix --tail=40",
	} {
		output, err := c.try(strings.Fields(command)...)
		if err != nil {
			output = err.Error()
		}
		t.Logf("%s\n%s", command, output)
	}
}
