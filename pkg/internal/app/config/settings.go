package config

import (
	"net/netip"
	"os"
	"strings"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/object"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/translate"
)

// maxLinkName is the kernel's limit on the name of an interface.
const maxLinkName = 15

// settings gathers the settings that decide how Kubernetes objects become the model.
func (r *resolver) settings() translate.Settings {
	dnsServices, err := translate.ParseDNSServices(r.flags.dnsServices)
	r.check("dns-services", err)
	settings := translate.Settings{
		NodeName:           r.nodeName(),
		BindAddress:        r.nodeIP(),
		NodePortAddresses:  r.nodePortAddresses(),
		LocalhostNodePorts: *r.document.IPTables.LocalhostNodePorts,
		MasqueradeAll:      r.masqueradeAll(),
		DropUnallocated:    r.document.Mode == modeNFTables,
		NoExternalIPs:      r.isGateOff(externalIPsGate),
		DefaultLane:        r.defaultLane(),
		Algorithm:          r.algorithm(),
		DNS:                r.flags.own.DNS.Mode.On() || r.usesDNSCache(),
		DNSServices:        dnsServices,
	}
	r.setPodDetection(&settings)
	return settings
}

// externalIPsGate is the one feature gate of kube-proxy's that means anything to sluice.
const externalIPsGate = "AllowServiceExternalIPs"

// isGateOff reads --feature-gates as well as the file, since kube-proxy applies that flag even with --config.
func (r *resolver) isGateOff(name string) bool {
	enabled, stated := r.flags.document.FeatureGates[name]
	if !stated {
		enabled, stated = r.document.FeatureGates[name]
	}
	return stated && !enabled
}

// defaultLane turns `auto` into `relay` under --handoff=false. That flag asks that flows stay in Go, and `auto` would
// send a busy Service's flows direct.
func (r *resolver) defaultLane() translate.LaneChoice {
	if r.flags.lane == translate.AutoLane && !r.flags.own.Handoff {
		return translate.RelayLane
	}
	return r.flags.lane
}

// algorithm returns the default balancing algorithm. An IPVS scheduler that sluice lacks draws a warning and not an
// error, since a configuration that works for kube-proxy must keep working.
func (r *resolver) algorithm() model.Algorithm {
	algorithm, err := translate.ParseAlgorithm(r.flags.algorithm)
	r.require(err == nil, "lb-algorithm", "%q is %v", r.flags.algorithm, err)
	scheduler := r.document.IPVS.Scheduler
	if r.document.Mode != modeIPVS || scheduler == "" || r.changed("lb-algorithm") {
		return algorithm
	}
	if algorithm, err = translate.ParseAlgorithm(scheduler); err != nil {
		r.warn("%s is %q, %v, so endpoints are chosen at random", r.name("ipvs-scheduler"), scheduler, err)
	}
	return algorithm
}

func (r *resolver) nodeName() string {
	name := r.document.HostnameOverride
	if name == "" {
		var err error
		name, err = os.Hostname()
		r.check("hostname-override", err)
	}
	name = strings.ToLower(strings.TrimSpace(name))
	if r.require(name != "", "hostname-override", "the node's name is empty") {
		r.require(!strings.Contains(name, "$("), "hostname-override",
			"%q names a variable that the pod does not define", r.document.HostnameOverride)
	}
	return name
}

func (r *resolver) nodeIP() netip.Addr {
	if r.document.BindAddress == "" {
		return netip.Addr{}
	}
	addr, ok := object.ParseAddr(r.document.BindAddress)
	r.require(ok, "bind-address", "%q is not an IP address", r.document.BindAddress)
	if addr.IsUnspecified() {
		return netip.Addr{}
	}
	return addr
}

func (r *resolver) nodePortAddresses() translate.NodePortAddresses {
	entries := words(r.document.NodePortAddresses...)
	if len(entries) == 0 && r.document.Mode == modeNFTables {
		entries = []string{"primary", "localhost"}
	}
	addresses, err := translate.ParseNodePortAddresses(entries)
	r.check("nodeport-addresses", err)
	return addresses
}

func (r *resolver) masqueradeAll() bool {
	if r.document.Mode == modeNFTables {
		return r.document.NFTables.MasqueradeAll
	}
	return r.document.IPTables.MasqueradeAll
}

func (r *resolver) setPodDetection(settings *translate.Settings) {
	d := r.document
	settings.DetectLocal = translate.DetectLocal(d.DetectLocalMode)
	oneOf(r, "detect-local-mode", settings.DetectLocal,
		translate.ByClusterCIDR, translate.ByNodeCIDR, translate.ByBridge, translate.ByInterfacePrefix)
	settings.ClusterCIDRs = r.clusterCIDRs()
	if settings.DetectLocal == translate.ByBridge {
		settings.Bridge = r.linkName("pod-bridge-interface", d.DetectLocal.BridgeInterface)
	}
	if settings.DetectLocal == translate.ByInterfacePrefix {
		settings.InterfacePrefix = r.linkName("pod-interface-name-prefix", d.DetectLocal.InterfaceNamePrefix)
	}
}

func (r *resolver) linkName(flag, name string) string {
	r.require(name != "" && len(name) <= maxLinkName, flag,
		"the pod detection mode %s needs a name of 1 to %d characters here", r.document.DetectLocalMode, maxLinkName)
	return name
}

func (r *resolver) clusterCIDRs() []netip.Prefix {
	var ranges []netip.Prefix
	for _, text := range words(r.document.ClusterCIDR) {
		prefix, ok := object.ParsePrefix(text)
		r.require(ok, "cluster-cidr", "%q is not a CIDR such as 10.244.0.0/16", text)
		ranges = append(ranges, prefix)
	}
	return ranges
}
