package config

import (
	"github.com/spf13/pflag"
	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"
)

// kube-proxy's modes. sluice has one data path, so the mode only picks defaults
// and the section of the file that applies.
const (
	modeIPTables kubeproxy.ProxyMode = "iptables"
	modeIPVS     kubeproxy.ProxyMode = "ipvs"
	modeNFTables kubeproxy.ProxyMode = "nftables"
)

const (
	healthzPort = 10256
	metricsPort = 10249
)

// extraFlags holds the flags of kube-proxy that do not map directly to a field of its configuration file.
type extraFlags struct {
	file, master, hostname   string
	logFormat                string
	healthzPort, metricsPort uint16
}

// fields gives the field of the file that takes the place of each flag. These
// flags are ignored beside --config.
var fields = map[string]string{
	"bind-address":                      "bindAddress",
	"bind-address-hard-fail":            "bindAddressHardFail",
	"cluster-cidr":                      "clusterCIDR",
	"config-sync-period":                "configSyncPeriod",
	"conntrack-max-per-core":            "conntrack.maxPerCore",
	"conntrack-min":                     "conntrack.min",
	"conntrack-tcp-be-liberal":          "conntrack.tcpBeLiberal",
	"conntrack-tcp-timeout-close-wait":  "conntrack.tcpCloseWaitTimeout",
	"conntrack-tcp-timeout-established": "conntrack.tcpEstablishedTimeout",
	"conntrack-udp-timeout":             "conntrack.udpTimeout",
	"conntrack-udp-timeout-stream":      "conntrack.udpStreamTimeout",
	"detect-local-mode":                 "detectLocalMode",
	"healthz-bind-address":              "healthzBindAddress",
	"healthz-port":                      "healthzBindAddress",
	"iptables-localhost-nodeports":      "iptables.localhostNodePorts",
	"iptables-masquerade-bit":           "iptables.masqueradeBit",
	"iptables-min-sync-period":          "iptables.minSyncPeriod",
	"iptables-sync-period":              "iptables.syncPeriod",
	"ipvs-exclude-cidrs":                "ipvs.excludeCIDRs",
	"ipvs-min-sync-period":              "ipvs.minSyncPeriod",
	"ipvs-scheduler":                    "ipvs.scheduler",
	"ipvs-strict-arp":                   "ipvs.strictARP",
	"ipvs-sync-period":                  "ipvs.syncPeriod",
	"ipvs-tcp-timeout":                  "ipvs.tcpTimeout",
	"ipvs-tcpfin-timeout":               "ipvs.tcpFinTimeout",
	"ipvs-udp-timeout":                  "ipvs.udpTimeout",
	"kube-api-burst":                    "clientConnection.burst",
	"kube-api-content-type":             "clientConnection.contentType",
	"kube-api-qps":                      "clientConnection.qps",
	"kubeconfig":                        "clientConnection.kubeconfig",
	"masquerade-all":                    "iptables.masqueradeAll",
	"metrics-bind-address":              "metricsBindAddress",
	"metrics-port":                      "metricsBindAddress",
	"nodeport-addresses":                "nodePortAddresses",
	"oom-score-adj":                     "oomScoreAdj",
	"pod-bridge-interface":              "detectLocal.bridgeInterface",
	"pod-interface-name-prefix":         "detectLocal.interfaceNamePrefix",
	"profiling":                         "enableProfiling",
	"proxy-mode":                        "mode",
	"proxy-port-range":                  "portRange",
	"show-hidden-metrics-for-version":   "showHiddenMetricsForVersion",
}

func (f *Flags) addConnectionFlags(set *pflag.FlagSet) {
	client := &f.document.ClientConnection
	set.StringVar(&f.extra.file, "config", "",
		"KubeProxyConfiguration `file`; it replaces each kube-proxy flag that has a field in it")
	set.StringVar(&f.extra.hostname, "hostname-override", "", "`name` of this Node, if it is not the host name")
	set.StringVar(&f.document.BindAddress, "bind-address", f.document.BindAddress,
		"`IP` to take as the node's primary address of its family")
	set.StringVar(&client.Kubeconfig, "kubeconfig", "", "`file` with the API server's address and credentials")
	set.StringVar(&f.extra.master, "master", "", "`URL` of the API server, in place of the kubeconfig's")
	set.Float32Var(&client.QPS, "kube-api-qps", client.QPS, "requests a second to the API server")
	set.Int32Var(&client.Burst, "kube-api-burst", client.Burst, "requests that may go to the API server at once")
	set.StringVar(&client.ContentType, "kube-api-content-type", client.ContentType,
		"media `type` of requests to the API server")
}

func (f *Flags) addServiceFlags(set *pflag.FlagSet) {
	d := f.document
	set.StringVar((*string)(&d.Mode), "proxy-mode", "",
		"the `mode` that kube-proxy had: iptables, ipvs or nftables; it only picks defaults")
	set.StringVar((*string)(&d.DetectLocalMode), "detect-local-mode", string(d.DetectLocalMode),
		"`way` to recognise pod traffic: ClusterCIDR, NodeCIDR, BridgeInterface, InterfaceNamePrefix")
	set.StringVar(&d.ClusterCIDR, "cluster-cidr", "", "the pods' `CIDRs`; other clients of a cluster IP are masqueraded")
	set.StringVar(&d.DetectLocal.BridgeInterface, "pod-bridge-interface", "",
		"`name` of the pods' bridge, for BridgeInterface")
	set.StringVar(&d.DetectLocal.InterfaceNamePrefix, "pod-interface-name-prefix", "",
		"`prefix` of the names of the pods' links, for InterfaceNamePrefix")
	set.BoolVar(&d.IPTables.MasqueradeAll, "masquerade-all", false, "masquerade every client of a cluster IP")
	set.StringSliceVar(&d.NodePortAddresses, "nodeport-addresses", nil,
		"local addresses that serve NodePorts: CIDRs, primary, localhost, all; unset means all, or primary,localhost "+
			"in nftables mode")
	set.StringVar(&d.IPVS.Scheduler, "ipvs-scheduler", "",
		"in ipvs mode, the scheduler that takes the place of --lb-algorithm: rr, wrr, lc, wlc, sh, mh")
	set.Var((*gatesValue)(&d.FeatureGates), "feature-gates",
		"Name=true or Name=false, for each of kube-proxy's `gates`; only AllowServiceExternalIPs has an effect")
	set.BoolVar(d.IPTables.LocalhostNodePorts, "iptables-localhost-nodeports", true, "serve NodePorts on 127.0.0.1 and ::1")
}

func (f *Flags) addServerFlags(set *pflag.FlagSet) {
	d := f.document
	set.StringVar(&d.HealthzBindAddress, "healthz-bind-address", d.HealthzBindAddress,
		"`IP:port` of /healthz, /livez and /readyz; empty for none")
	set.StringVar(&d.MetricsBindAddress, "metrics-bind-address", d.MetricsBindAddress,
		"`IP:port` of /metrics; empty for none")
	set.Uint16Var(&f.extra.healthzPort, "healthz-port", healthzPort,
		"`port` for a --healthz-bind-address that has none; 0 turns the server off")
	set.Uint16Var(&f.extra.metricsPort, "metrics-port", metricsPort,
		"`port` for a --metrics-bind-address that has none; 0 turns the server off")
	_ = set.MarkHidden("healthz-port")
	_ = set.MarkHidden("metrics-port")
	set.BoolVar(&d.BindAddressHardFail, "bind-address-hard-fail", false,
		"exit if either address is taken, rather than try again")
	set.BoolVar(&d.EnableProfiling, "profiling", false, "serve /debug/pprof beside the metrics")
	set.DurationVar(&d.IPTables.SyncPeriod.Duration, "iptables-sync-period", defaultSyncPeriod,
		"health fails when a change has waited for twice this long")
	set.DurationVar(&d.IPVS.SyncPeriod.Duration, "ipvs-sync-period", defaultSyncPeriod, "the same, in ipvs mode")
	set.Uint32VarP((*uint32)(&d.Logging.Verbosity), "v", "v", 0, "log `level`; 4 logs every relayed flow")
	choiceVar(set, &f.extra.logFormat, "logging-format", "format of the log", "text", "json")
}

func (f *Flags) addNodeFlags(set *pflag.FlagSet) {
	c := &f.document.Conntrack
	set.Int32Var(f.document.OOMScoreAdj, "oom-score-adj", *f.document.OOMScoreAdj,
		"the daemon's OOM score adjustment, from -1000 to 1000")
	set.Int32Var(c.MaxPerCore, "conntrack-max-per-core", *c.MaxPerCore,
		"conntrack entries for each CPU; 0 leaves the limit alone")
	set.Int32Var(c.Min, "conntrack-min", *c.Min, "least conntrack limit, whatever the number of CPUs")
	set.DurationVar(&c.TCPEstablishedTimeout.Duration, "conntrack-tcp-timeout-established",
		c.TCPEstablishedTimeout.Duration, "conntrack's timeout for idle TCP; 0 leaves it alone")
	set.DurationVar(&c.TCPCloseWaitTimeout.Duration, "conntrack-tcp-timeout-close-wait", c.TCPCloseWaitTimeout.Duration,
		"conntrack's timeout for CLOSE_WAIT; 0 leaves it alone")
	set.BoolVar(&c.TCPBeLiberal, "conntrack-tcp-be-liberal", false, "make conntrack accept TCP segments outside the window")
	set.DurationVar(&c.UDPTimeout.Duration, "conntrack-udp-timeout", 0,
		"conntrack's timeout for unanswered UDP; 0 leaves it alone")
	set.DurationVar(&c.UDPStreamTimeout.Duration, "conntrack-udp-timeout-stream", 0,
		"conntrack's timeout for two-way UDP; 0 leaves it alone")
}

func (a *Actions) addFlags(set *pflag.FlagSet) {
	set.BoolVar(&a.Cleanup, "cleanup", false, "do what 'sluice cleanup' does, and exit")
	set.BoolVar(&a.InitOnly, "init-only", false, "apply the conntrack settings, and exit")
	set.StringVar(&a.WriteConfigTo, "write-config-to", "", "write the kube-proxy settings to this `file`, and exit")
	set.StringVar(&a.Version, "version", "false", "print the version, and exit")
	set.Lookup("version").NoOptDefVal = "true"
}
