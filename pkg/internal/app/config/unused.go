package config

import (
	"cmp"
	"maps"
	"slices"

	"github.com/spf13/pflag"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"

	"github.com/sluice-proxy/sluice/pkg/internal/cluster/translate"
)

// addDeprecatedFlags defines the flags of earlier releases, with the defaults that they had.
func addDeprecatedFlags(set *pflag.FlagSet) {
	set.Uint32("fwmark", 0x1000, "")
	set.Int("route-table", 10260, "")
	set.Uint16("relay-port", 10260, "")
}

// addIgnoredFlags defines kube-proxy's flags that only need to parse.
func (f *Flags) addIgnoredFlags(set *pflag.FlagSet) {
	d := f.document
	set.DurationVar(&d.ConfigSyncPeriod.Duration, "config-sync-period", defaultConfigSyncPeriod, "")
	set.Int32Var(d.IPTables.MasqueradeBit, "iptables-masquerade-bit", *d.IPTables.MasqueradeBit, "")
	set.DurationVar(&d.IPTables.MinSyncPeriod.Duration, "iptables-min-sync-period", defaultMinSyncPeriod, "")
	set.StringSliceVar(&d.IPVS.ExcludeCIDRs, "ipvs-exclude-cidrs", nil, "")
	set.DurationVar(&d.IPVS.MinSyncPeriod.Duration, "ipvs-min-sync-period", defaultMinSyncPeriod, "")
	set.BoolVar(&d.IPVS.StrictARP, "ipvs-strict-arp", false, "")
	set.DurationVar(&d.IPVS.TCPTimeout.Duration, "ipvs-tcp-timeout", 0, "")
	set.DurationVar(&d.IPVS.TCPFinTimeout.Duration, "ipvs-tcpfin-timeout", 0, "")
	set.DurationVar(&d.IPVS.UDPTimeout.Duration, "ipvs-udp-timeout", 0, "")
	set.StringVar(&d.PortRange, "proxy-port-range", "", "")
	set.StringVar(&d.ShowHiddenMetricsForVersion, "show-hidden-metrics-for-version", "", "")
	set.String("boot-id-file", "/proc/sys/kernel/random/boot_id", "")
	set.String("machine-id-file", "/etc/machine-id,/var/lib/dbus/machine-id", "")
	set.String("vmodule", "", "")
	set.Duration("log-flush-frequency", defaultLogFlush, "")
	set.String("log-json-info-buffer-size", "0", "")
	set.Bool("log-json-split-stream", false, "")
	set.String("log-text-info-buffer-size", "0", "")
	set.Bool("log-text-split-stream", false, "")
}

// warnUnused gives one warning for each setting that has no effect.
func (r *resolver) warnUnused() {
	for _, group := range r.flags.groups {
		group.flags.VisitAll(func(flag *pflag.Flag) {
			if flag.Changed {
				r.warnUnusedFlag(flag, group.isIgnored())
			}
		})
	}
	if r.file != "" {
		r.warnUnusedFields()
	}
	gates := slices.Concat(slices.Collect(maps.Keys(r.document.FeatureGates)),
		slices.Collect(maps.Keys(r.flags.document.FeatureGates)))
	gates = slices.DeleteFunc(gates, func(name string) bool { return name == externalIPsGate })
	slices.Sort(gates)
	if len(gates) > 0 {
		r.warn("the feature gates %q have no effect in sluice", slices.Compact(gates))
	}
	for _, setting := range r.overridden() {
		if setting.unused {
			r.warn("%s has no effect %s", r.name(setting.name), setting.because)
		}
	}
}

func (r *resolver) warnUnusedFlag(flag *pflag.Flag, ignored bool) {
	field, hasField := fields[flag.Name]
	switch {
	case ignored && flag.Value.String() != flag.DefValue:
		r.warn("--%s has no effect in sluice", flag.Name)
	case !ignored && hasField && r.file != "":
		r.warn("--%s has no effect beside --config; set %s in the file", flag.Name, field)
	}
}

func (r *resolver) warnUnusedFields() {
	d := r.document
	for _, field := range []struct {
		path string
		set  bool
	}{
		{"configSyncPeriod", d.ConfigSyncPeriod.Duration != defaultConfigSyncPeriod},
		{"iptables.minSyncPeriod", d.IPTables.MinSyncPeriod.Duration != defaultMinSyncPeriod},
		{"ipvs.excludeCIDRs", len(d.IPVS.ExcludeCIDRs) > 0},
		{"ipvs.minSyncPeriod", d.IPVS.MinSyncPeriod.Duration != defaultMinSyncPeriod},
		{"ipvs.strictARP", d.IPVS.StrictARP},
		{"ipvs.tcpFinTimeout", d.IPVS.TCPFinTimeout.Duration != 0},
		{"ipvs.tcpTimeout", d.IPVS.TCPTimeout.Duration != 0},
		{"ipvs.udpTimeout", d.IPVS.UDPTimeout.Duration != 0},
		{"logging.flushFrequency", d.Logging.FlushFrequency.Duration.Duration != defaultLogFlush},
		{"logging.options", hasLogOptions(d)},
		{"logging.vmodule", len(d.Logging.VModule) > 0},
		{"nftables.minSyncPeriod", d.NFTables.MinSyncPeriod.Duration != defaultMinSyncPeriod},
		{"portRange", d.PortRange != ""},
		{"showHiddenMetricsForVersion", d.ShowHiddenMetricsForVersion != ""},
		{"windowsRunAsService", d.WindowsRunAsService},
		{"winkernel", d.Winkernel != kubeproxy.KubeProxyWinkernelConfiguration{}},
	} {
		if field.set {
			r.warn("%s: %s has no effect in sluice", r.file, field.path)
		}
	}
}

func hasLogOptions(d *kubeproxy.KubeProxyConfiguration) bool {
	text, json := d.Logging.Options.Text, d.Logging.Options.JSON
	return text.SplitStream || json.SplitStream || !text.InfoBufferSize.IsZero() || !json.InfoBufferSize.IsZero()
}

// override is a setting that another one can leave without effect.
type override struct {
	name    string
	unused  bool
	because string
}

func (r *resolver) overridden() []override {
	d, own := r.document, r.flags.own
	detect := translate.DetectLocal(d.DetectLocalMode)
	detector := "with the pod detection mode " + string(detect)
	mode := "in " + string(cmp.Or(d.Mode, modeIPTables)) + " mode"
	fromManifests, noDNS := own.Manifests != "", !own.DNS.Mode.On()
	otherPeriod := func(period metav1.Duration) bool {
		return period.Duration != defaultSyncPeriod && period.Duration != r.syncPeriod()
	}
	return []override{
		{"cluster-cidr", d.ClusterCIDR != "" && detect != translate.ByClusterCIDR, detector},
		{"pod-bridge-interface", d.DetectLocal.BridgeInterface != "" && detect != translate.ByBridge, detector},
		{
			"pod-interface-name-prefix", d.DetectLocal.InterfaceNamePrefix != "" &&
				detect != translate.ByInterfacePrefix, detector,
		},
		{"masquerade-all", d.IPTables.MasqueradeAll && !r.masqueradeAll(), mode},
		{"nftables.masqueradeAll", d.NFTables.MasqueradeAll && !r.masqueradeAll(), mode},
		{"nftables.syncPeriod", r.file != "" && otherPeriod(d.NFTables.SyncPeriod), mode},
		{"ipvs-scheduler", d.IPVS.Scheduler != "" && d.Mode != modeIPVS, mode},
		{
			"ipvs-scheduler", d.IPVS.Scheduler != "" && d.Mode == modeIPVS &&
				r.changed("lb-algorithm"), "beside --lb-algorithm",
		},
		{"ipvs-sync-period", otherPeriod(d.IPVS.SyncPeriod), mode},
		{"iptables-sync-period", otherPeriod(d.IPTables.SyncPeriod), mode},
		{"kubeconfig", fromManifests && d.ClientConnection.Kubeconfig != "", "beside --manifests"},
		{"master", fromManifests && r.changed("master"), "beside --manifests"},
		{"handoff-after", !own.Handoff && r.changed("handoff-after"), "with --handoff=false"},
		{"dns-all-suffixes", noDNS && own.DNS.AllSuffixes, "with --dns-search=off"},
		{"dns-services", noDNS && !r.usesDNSCache() && r.changed("dns-services"), "with --dns-search=off"},
		{"dns-default-namespace", noDNS && r.changed("dns-default-namespace"), "with --dns-search=off"},
	}
}
