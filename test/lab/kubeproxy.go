package lab

import (
	"os"
	"path/filepath"
	"strings"
)

// KubeProxyMode is the way in which the real kube-proxy programs the kernel.
type KubeProxyMode string

// The modes. IPTables uses the nf_tables back end of iptables.
const (
	NFTables       KubeProxyMode = "nftables"
	IPTables       KubeProxyMode = "iptables"
	IPTablesLegacy KubeProxyMode = "iptables-legacy"
)

// StartKubeProxy runs the real kube-proxy, and waits for its first sync of both
// families. The lab needs Options.APIServer. Flags work as in StartSluice.
func (n *Node) StartKubeProxy(t TB, mode KubeProxyMode, flags ...string) *Process {
	t.Helper()
	p := n.LaunchKubeProxy(t, mode, flags...)
	for _, family := range Families {
		p.AwaitLog(t, "SyncProxyRules complete", string(family))
	}
	return p
}

// LaunchKubeProxy is StartKubeProxy without the wait.
func (n *Node) LaunchKubeProxy(t TB, mode KubeProxyMode, flags ...string) *Process {
	t.Helper()
	if n.lab.API == nil {
		t.Fatalf("kube-proxy needs a lab with Options.APIServer")
	}
	defaults := append(n.proxyFlags(),
		"--kubeconfig="+n.lab.API.Kubeconfig(ProxyUser),
		"--proxy-mode="+strings.TrimSuffix(string(mode), "-legacy"))
	cmd := Command(t, "kube-proxy", override(defaults, flags)...)
	cmd.Env = append(cmd.Env, "PATH="+n.firewallPrograms(t, mode))
	p := n.SpawnCommand(t, cmd)
	n.addProxy(p)
	return p
}

// firewallPrograms makes a directory of the programs that kube-proxy runs, since
// it takes whichever iptables it finds on PATH.
func (n *Node) firewallPrograms(t TB, mode KubeProxyMode) string {
	t.Helper()
	dir, err := os.MkdirTemp(n.lab.Dir, "path")
	Must(t, err)
	iptables := "xtables-nft-multi"
	if mode == IPTablesLegacy {
		iptables = "xtables-legacy-multi"
	}
	for _, name := range []string{"iptables", "ip6tables"} {
		for _, suffix := range []string{"", "-save", "-restore"} {
			Must(t, os.Symlink(Program(t, iptables), filepath.Join(dir, name+suffix)))
		}
	}
	Must(t, os.Symlink(Program(t, "nft"), filepath.Join(dir, "nft")))
	return dir
}
