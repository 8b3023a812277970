package config

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"github.com/sluice-proxy/sluice/pkg/internal/cluster/translate"
)

const header = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n"

func load(t *testing.T, file, args string) (*Config, error) {
	set := pflag.NewFlagSet("run", pflag.ContinueOnError)
	flags := AddFlags(set)
	if file != "" {
		path := filepath.Join(t.TempDir(), "config")
		if err := os.WriteFile(path, []byte(file), 0o600); err != nil {
			t.Fatal(err)
		}
		args += " --config=" + path
	}
	if err := set.Parse(strings.Fields("--hostname-override=Node1 --resolv-conf= " + args)); err != nil {
		return nil, err
	}
	return flags.Config()
}

func summary(c *Config) string {
	return fmt.Sprintf("node=%s kubeconfig=%s pods=%v health=%s metrics=%s perCore=%d established=%s masquerade=%t "+
		"handoff=%t algorithm=%s externalIPs=%t warnings=%d",
		c.Settings.NodeName, c.API.Kubeconfig, c.Settings.ClusterCIDRs, c.Healthz, c.Metrics, c.Conntrack.MaxPerCore,
		c.Conntrack.TCPEstablished,
		c.Settings.MasqueradeAll, c.Handoff, c.Settings.Algorithm, !c.Settings.NoExternalIPs, len(c.Warnings))
}

func TestWhatInstallersWrite(t *testing.T) {
	kubeadm, err := os.ReadFile("testdata/kubeadm.yaml")
	if err != nil {
		t.Fatal(err)
	}
	for name, c := range map[string]struct{ file, args, want string }{
		"kubeadm": {string(kubeadm), "",
			"node=node1 kubeconfig=/var/lib/kube-proxy/kubeconfig.conf pods=[10.244.0.0/16 fd00:244::/56] " +
				"health=0.0.0.0:10256 metrics=127.0.0.1:10249 perCore=32768 established=24h0m0s masquerade=false " +
				"handoff=true warnings=0"},
		"kind": {
			header + "mode: nftables\nconntrack: {maxPerCore: 0, tcpEstablishedTimeout: 0s}\n", "",
			"perCore=0 established=0s",
		},
		"EKS": {
			header + "mode: iptables\nclusterCIDR: \"\"\nmetricsBindAddress: 0.0.0.0:10249\n", "--v=2",
			"pods=[] metrics=0.0.0.0:10249",
		},
		"a metrics address": {header, "--metrics-address=192.0.2.1", "metrics=192.0.2.1:10249"},
		"one that the file's wildcard covers": {
			header + "metricsBindAddress: 0.0.0.0:10249\n", "--metrics-address=192.0.2.1", "metrics=0.0.0.0:10249",
		},
		"one with a port": {
			header + "metricsBindAddress: 0.0.0.0:10249\n", "--metrics-address=192.0.2.1:10249", "metrics=192.0.2.1:10249",
		},
		"kops": {"", "--kubeconfig=/k --master=https://api --cluster-cidr=100.96.0.0/11 " +
			"--conntrack-max-per-core=131072 --oom-score-adj=-998 --v=2",
			"kubeconfig=/k pods=[100.96.0.0/11] perCore=131072 warnings=0"},
		"k3s":                        {"", "--proxy-mode=iptables --healthz-bind-address=127.0.0.1", "health=127.0.0.1:10256"},
		"the mode picks the section": {header + "mode: nftables\nnftables: {masqueradeAll: true}\n", "", "masquerade=true"},
		"sluice's flags beside a file": {
			header, "--handoff=false --masquerade-all", "handoff=false masquerade=false warnings=1",
		},
		"an unknown field":         {header + "novelty: 1\n", "", "warnings=1"},
		"a setting with no effect": {"", "--ipvs-scheduler=lc", "warnings=1"},
		"empty values":             {"", "--bind-address= --kube-api-content-type=", "health=0.0.0.0:10256 warnings=0"},
		"a timeout that conntrack cannot hold": {
			"", "--conntrack-tcp-timeout-established=1000h", "established=576h0m0s warnings=1",
		},
		"gates": {
			header + "featureGates: {AllowServiceExternalIPs: false, A: true}\n", "--feature-gates=B=true",
			"externalIPs=false warnings=1",
		},
		"a gate beside a file": {header, "--feature-gates=AllowServiceExternalIPs=false", "externalIPs=false warnings=0"},
		"a scheduler":          {header + "mode: ipvs\nipvs: {scheduler: wlc}\n", "", "algorithm=least-connection warnings=0"},
		"a scheduler that sluice lacks": {
			header + "mode: ipvs\nipvs: {scheduler: nq}\n", "", "algorithm=random warnings=1",
		},
		"an algorithm beside a scheduler": {
			"", "--proxy-mode=ipvs --ipvs-scheduler=rr --lb-algorithm=sh", "algorithm=source-hash warnings=1",
		},
		"JSON": {
			`{"apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration", "clusterCIDR": "10.0.0.0/8"}`, "", "pods=[10.0.0.0/8]",
		},
		"BOM, CRLF and empty documents": {
			"\ufeff---\r\n# note\r\n---\r\n" +
				strings.ReplaceAll(header+"clusterCIDR: 10.0.0.0/8\n---\n", "\n", "\r\n"), "", "pods=[10.0.0.0/8]",
		},
	} {
		config, err := load(t, c.file, c.args)
		if err != nil {
			t.Errorf("%s: %v", name, err)
			continue
		}
		for want := range strings.FieldsSeq(c.want) {
			if got := summary(config); !strings.Contains(got, want) {
				t.Errorf("%s: got %s %q, want %s", name, got, config.Warnings, want)
			}
		}
	}
}

func TestFlagsThatNeedGoKeepBusyServicesInIt(t *testing.T) {
	for args, want := range map[string]translate.LaneChoice{
		"":                                      translate.AutoLane,
		"--handoff=false":                       translate.RelayLane,
		"--metrics-per-service":                 translate.AutoLane,
		"--handoff=false --default-lane=direct": translate.DirectLane,
	} {
		c, err := load(t, "", args)
		if err != nil {
			t.Fatal(err)
		}
		if got := c.Settings.DefaultLane; got != want {
			t.Errorf("with %q the default lane is %s, want %s", args, got, want)
		}
	}
}

func TestAWrongFieldIsNamed(t *testing.T) {
	for file, want := range map[string]string{
		header + "mode: fast\n":                    "mode",
		header + "clusterCIDR: nowhere\n":          "clusterCIDR",
		header + "conntrack: {min: many}\n":        "line 3: conntrack.min: found string, expected a number",
		header + "ipvs:\n  syncPeriod: soon\n":     `line 4: ipvs.syncPeriod: time: invalid duration "soon"`,
		header + "ipvs:\n  syncPeriod: 5parsecs\n": "line 4: ipvs.syncPeriod",
		header + "ipvs:\n  syncPeriod: 30\n":       "line 4: ipvs.syncPeriod: found number, expected a string",
		header + "big: &b " + strings.Repeat("x", 100_000) + "\nlist: [" + strings.Repeat("*b, ", 30_000) +
			"]\n": "limit of 32 MiB",
		"kind: KubeletConfiguration\n":     "KubeProxyConfiguration",
		strings.Repeat("---\n", 5_000_000): "limit of 1 MiB",
	} {
		if _, err := load(t, file, ""); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.200q gave %v, want an error that names %s", file, err, want)
		}
	}
}

// Whatever is accepted must come out of --write-config-to meaning the same.
func FuzzFile(f *testing.F) {
	for _, seed := range []string{"", "mode: nftables\nnodePortAddresses: [primary]\n",
		"bindAddress: '::'\nhealthzBindAddress: '[::1]'\n", "conntrack: {maxPerCore: 0}\n", "iptables: []"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, fields string) {
		first, err := load(t, header+fields, "")
		if err != nil {
			return
		}
		path := filepath.Join(t.TempDir(), "written")
		if err := first.WriteFile(path); err != nil {
			t.Fatal(err)
		}
		second, err := load(t, "", "--config="+path)
		if err != nil {
			t.Fatal(err)
		}
		first.Warnings, second.Warnings = nil, nil
		if summary(first) != summary(second) {
			t.Errorf("%s became %s", summary(first), summary(second))
		}
	})
}
