package config

import (
	"errors"
	"io/fs"
	"net/netip"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/resolvconf"
	"github.com/sluice-proxy/sluice/pkg/internal/app/takeover"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/translate"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

const (
	// defaultShutdownGrace ends before the 30 s that a kubelet gives a pod.
	defaultShutdownGrace = 20 * time.Second

	minFlows, maxFlows = 1 << 6, 1 << 22
	maxDialAttempts    = 16
)

// AddFlags defines the flags that name the paths.
func (p *Paths) AddFlags(set *pflag.FlagSet) {
	set.StringVar(&p.StateDir, "state-dir", "/run/sluice",
		"`directory` for the control socket, shared by the daemons that take over from each other")
	set.StringVar(&p.BPFFS, "bpffs", "/sys/fs/bpf", "mounted BPF `filesystem` that holds the pinned programs and maps")
	set.String("cgroup-root", "", "`path` of a cgroup hierarchy; accepted and unused, since sluice has no cgroup hook")
}

func (o *Own) addStateFlags(set *pflag.FlagSet) {
	set.StringVar(&o.Manifests, "manifests", "",
		"`path` of a file or directory of Services and EndpointSlices, read in place of an API server and "+
			"reloaded on change")
	o.AddFlags(set)
	set.BoolVar(&o.RemoveKubeProxyRules, "remove-kube-proxy-rules", false,
		"remove the rules of a kube-proxy that has stopped, in place of standing by for them")
}

func (o *Own) addUpgradeFlags(set *pflag.FlagSet) {
	set.StringVar(&o.Instance, "instance", "", "`name` that stays the same across restarts, such as the pod's UID; "+
		"an instance never takes the node back from a later one")
	set.DurationVar(&o.TakeoverTimeout, "takeover-timeout", takeover.DefaultTimeout,
		"how long a takeover may take before the running daemon carries on")
	set.DurationVar(&o.ShutdownGrace, "shutdown-grace-period", defaultShutdownGrace,
		"how long connections that cannot be handed off may drain after SIGTERM")
}

func (f *Flags) addFlowFlags(set *pflag.FlagSet) {
	o := &f.own
	choiceVar(set, &f.lane, "default-lane", "lane of a Service that has no sluice/lane annotation; auto is the "+
		"relay, except while the Service is busy", translate.AutoLane, translate.RelayLane, translate.DirectLane)
	set.StringVar(&f.algorithm, "lb-algorithm", "random",
		"`algorithm` of a Service that has no sluice/lb-algorithm annotation: random, round-robin, least-connection, "+
			"source-hash")
	set.BoolVar(&o.Handoff, "handoff", true, "move relayed flows that live on into the kernel")
	set.DurationVar(&o.HandoffAfter, "handoff-after", contract.DefaultHandoffDelay,
		"age at which a relayed flow is handed off")
	set.BoolVar(&o.Bypass, "bypass", true, "let the packets of lasting flows skip netfilter and routing")
	set.DurationSliceVar(&o.DialTimeouts, "dial-timeouts", contract.DefaultDialTimeouts(),
		"`durations` to wait for an endpoint, one for each attempt; the last candidate always gets the longest")
	set.DurationVar(&o.RelayMaxDelay, "relay-max-delay", contract.DefaultMaxDelay,
		"how long work may wait for the relay, on average, before new flows go direct")
	set.DurationVar(&o.UDPIdle, "udp-idle-timeout", contract.DefaultUDPIdle,
		"how long a silent UDP flow keeps its endpoint")
	set.IntVar(&o.MaxFlows, "max-flows", 0,
		"capacity of the kernel's flow table; 0 means 32768 for each CPU, from 131072 to 1048576")
}

func (f *Flags) addDNSFlags(set *pflag.FlagSet) {
	dns := &f.own.DNS
	choiceVar(set, &dns.Mode, "dns-search", "what the relay does with DNS search suffixes", contract.DNSRetry,
		contract.DNSShortcut, contract.DNSOff)
	set.BoolVar(&dns.Cache, "dns-cache", true,
		"answer a pod's repeated DNS queries on the node; --dns-search=off changes the default to false")
	set.BoolVar(&dns.AllSuffixes, "dns-all-suffixes", false,
		"retry names of several labels with the node's and the pod's suffixes too, and not just the cluster's")
	set.StringSliceVar(&f.dnsServices, "dns-services", nil,
		"ports that carry DNS, besides dns and dns-tcp in kube-system: NAMESPACE/NAME[:PORT], NAMESPACE/*, * or the "+
			"name of a port")
	set.StringVar(&dns.ClusterDomain, "cluster-domain", "cluster.local",
		"the cluster's DNS `domain`; unless it is given, another may be learnt from the cluster's DNS")
	set.StringVar(&dns.DefaultNamespace, "dns-default-namespace", "",
		"`namespace` to search for clients that are not known pods")
	set.StringVar(&f.resolvConf, "resolv-conf", "/etc/resolv.conf",
		"`file` with the node's search suffixes; empty for none")
}

func (f *Flags) addMonitoringFlags(set *pflag.FlagSet) {
	o := &f.own
	set.StringVar(&f.metricsAddress, "metrics-address", "",
		"`IP` or IP:PORT to serve metrics on; unlike --metrics-bind-address, it overrides the configuration file, "+
			"except that an IP alone leaves a wildcard address on port 10249 as it is")
	set.BoolVar(&o.MetricsPerService, "metrics-per-service", false,
		"also export flows, failures and handshake times for each Service")
	set.StringVar(&o.FlowLog, "flow-log", "",
		"`path` of a file, or - for standard output, that gets a line of JSON for each flow that ends or fails")
	set.StringSliceVar(&f.flowFilter, "flow-log-filter", nil,
		"`terms` that a logged flow must match, named like the flags of 'sluice flows': "+
			"service=shop/,protocol=tcp,sample=100")
	set.StringVar(&o.ProbeSocket, "probe-socket", "",
		"`path` of a Unix socket on which only this process answers 'sluice probe'")
}

func (r *resolver) checkOwn(o *Own) {
	r.require(o.StateDir != "", "state-dir", "it must name a directory")
	r.require(o.BPFFS != "", "bpffs", "it must name a directory")
	within(r, "takeover-timeout", o.TakeoverTimeout, 100*time.Millisecond, time.Hour)
	within(r, "shutdown-grace-period", o.ShutdownGrace, 0, 24*time.Hour)
	r.checkFlows(o)
	r.completeDNS(&o.DNS)
	var err error
	o.FlowFilter, err = report.ParseFilter(r.flags.flowFilter)
	r.check("flow-log-filter", err)
	r.require(o.FlowLog != "" || len(r.flags.flowFilter) == 0, "flow-log-filter", "it needs --flow-log")
}

// moveMetrics applies --metrics-address. It first saves the configured addresses, since a kube-proxy on this node would
// still listen on those.
func (r *resolver) moveMetrics(inherited *Inherited) {
	inherited.KubeProxyServers = []netip.AddrPort{inherited.Healthz, inherited.Metrics}
	text := r.flags.metricsAddress
	if addr, err := netip.ParseAddr(text); err == nil {
		// A configured wildcard serves that address already, and others that scripts may be using.
		if !inherited.Metrics.Addr().IsUnspecified() || inherited.Metrics.Port() != metricsPort {
			inherited.Metrics = netip.AddrPortFrom(addr, metricsPort)
		}
	} else if text != "" {
		inherited.Metrics, err = netip.ParseAddrPort(text)
		r.require(err == nil && inherited.Metrics.Port() != 0, "metrics-address",
			"%q is neither an IP address nor one with a port", text)
	}
}

func (r *resolver) checkFlows(o *Own) {
	within(r, "handoff-after", o.HandoffAfter, time.Microsecond, 24*time.Hour)
	within(r, "relay-max-delay", o.RelayMaxDelay, 10*time.Millisecond, time.Minute)
	within(r, "udp-idle-timeout", o.UDPIdle, 100*time.Millisecond, 24*time.Hour)
	if o.MaxFlows != 0 {
		within(r, "max-flows", o.MaxFlows, minFlows, maxFlows)
	}
	r.require(len(o.DialTimeouts) > 0 && len(o.DialTimeouts) <= maxDialAttempts, "dial-timeouts",
		"it takes 1 to %d durations", maxDialAttempts)
	for _, timeout := range o.DialTimeouts {
		within(r, "dial-timeouts", timeout, time.Millisecond, 2*time.Minute)
	}
}

// usesDNSCache reports whether the DNS cache is on. --dns-search=off turns it off too, unless --dns-cache is given
// explicitly.
func (r *resolver) usesDNSCache() bool {
	dns := r.flags.own.DNS
	return dns.Cache && (dns.Mode.On() || r.changed("dns-cache"))
}

// completeDNS checks the DNS settings and adds the node's search list.
func (r *resolver) completeDNS(dns *contract.DNSConfig) {
	dns.DomainGiven = r.changed("cluster-domain")
	dns.Cache = r.usesDNSCache()
	dns.ClusterDomain = strings.ToLower(strings.TrimSuffix(dns.ClusterDomain, "."))
	r.check("cluster-domain", contract.CheckDomain(dns.ClusterDomain))
	r.require(dns.DefaultNamespace == "" || len(validation.IsDNS1123Label(dns.DefaultNamespace)) == 0,
		"dns-default-namespace", "%q is not the name of a namespace, which has a-z, 0-9 and '-'", dns.DefaultNamespace)
	if !dns.Mode.On() {
		return
	}
	var err error
	dns.NodeSuffixes, err = resolvconf.Searches(r.flags.resolvConf)
	if errors.Is(err, fs.ErrNotExist) && !r.changed("resolv-conf") {
		r.warn("%s does not exist, so DNS retries use the cluster's suffixes only", r.flags.resolvConf)
		return
	}
	r.check("resolv-conf", err)
}
