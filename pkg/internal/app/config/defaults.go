package config

import (
	"cmp"
	"net/netip"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"

	"github.com/sluice-proxy/sluice/pkg/internal/cluster/object"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/translate"
)

// kube-proxy's defaults.
const (
	defaultSyncPeriod       = 30 * time.Second
	defaultMinSyncPeriod    = time.Second
	defaultConfigSyncPeriod = 15 * time.Minute
	defaultLogFlush         = 5 * time.Second
	defaultMasqueradeBit    = 14
)

// applyDefaults fills in what kube-proxy would. An empty string, a null and a
// period of zero ask for the default. The pointers tell an explicit 0 or false
// from an absent field.
func applyDefaults(d *kubeproxy.KubeProxyConfiguration) {
	d.APIVersion, d.Kind = kubeproxy.SchemeGroupVersion.String(), kind
	fill(&d.BindAddress, "0.0.0.0")
	healthz, metrics := defaultServers(d.BindAddress)
	fill(&d.HealthzBindAddress, healthz)
	fill(&d.MetricsBindAddress, metrics)
	fill(&d.DetectLocalMode, kubeproxy.LocalMode(translate.ByClusterCIDR))
	fill(&d.OOMScoreAdj, new(int32(-999)))
	fill(&d.ConfigSyncPeriod.Duration, defaultConfigSyncPeriod)

	fill(&d.ClientConnection.ContentType, protobufType)
	fill(&d.ClientConnection.QPS, 5)
	fill(&d.ClientConnection.Burst, 10)

	fill(&d.Logging.Format, "text")
	fill(&d.Logging.FlushFrequency.Duration.Duration, defaultLogFlush)
	d.Logging.FlushFrequency.SerializeAsString = true

	fill(&d.Conntrack.MaxPerCore, new(int32(32768)))
	fill(&d.Conntrack.Min, new(int32(131072)))
	fill(&d.Conntrack.TCPEstablishedTimeout, &metav1.Duration{Duration: 24 * time.Hour})
	fill(&d.Conntrack.TCPCloseWaitTimeout, &metav1.Duration{Duration: time.Hour})

	fill(&d.IPTables.LocalhostNodePorts, new(true))
	fill(&d.IPTables.MasqueradeBit, new(int32(defaultMasqueradeBit)))
	fill(&d.NFTables.MasqueradeBit, new(int32(defaultMasqueradeBit)))
	for _, period := range []*metav1.Duration{&d.IPTables.SyncPeriod, &d.IPVS.SyncPeriod, &d.NFTables.SyncPeriod} {
		fill(&period.Duration, defaultSyncPeriod)
	}
	for _, period := range []*metav1.Duration{&d.IPTables.MinSyncPeriod, &d.IPVS.MinSyncPeriod, &d.NFTables.MinSyncPeriod} {
		fill(&period.Duration, defaultMinSyncPeriod)
	}
}

func fill[T comparable](field *T, fallback T) { *field = cmp.Or(*field, fallback) }

// defaultServers returns the health and metrics addresses in the family of bindAddress.
func defaultServers(bindAddress string) (healthz, metrics string) {
	all, loopback := netip.IPv4Unspecified(), netip.AddrFrom4([4]byte{127, 0, 0, 1})
	if addr, ok := object.ParseAddr(bindAddress); ok && addr.Is6() {
		all, loopback = netip.IPv6Unspecified(), netip.IPv6Loopback()
	}
	return netip.AddrPortFrom(all, healthzPort).String(), netip.AddrPortFrom(loopback, metricsPort).String()
}
