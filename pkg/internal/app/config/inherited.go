package config

import (
	"math"
	"net/netip"
	"time"

	"github.com/sluice-proxy/sluice/pkg/internal/cluster/kube"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/logging"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/version"
)

const (
	protobufType = "application/vnd.kubernetes.protobuf"
	jsonType     = "application/json"
	// maxConntrackTimeout still fits the kernel's 32-bit count of ticks at 1000 Hz.
	maxConntrackTimeout = 24 * 24 * time.Hour
)

// inherited checks kube-proxy's settings and gives them their meaning in sluice.
func (r *resolver) inherited() Inherited {
	d := r.document
	if d.Mode != "" {
		oneOf(r, "proxy-mode", d.Mode, modeIPTables, modeIPVS, modeNFTables)
	}
	within(r, "oom-score-adj", *d.OOMScoreAdj, -1000, 1000)
	r.checkSyncPeriod()
	return Inherited{
		File:         r.file,
		API:          r.api(),
		Healthz:      r.server("healthz-bind-address", d.HealthzBindAddress, r.flags.extra.healthzPort, healthzPort),
		Metrics:      r.server("metrics-bind-address", d.MetricsBindAddress, r.flags.extra.metricsPort, metricsPort),
		BindHardFail: d.BindAddressHardFail,
		Profiling:    d.EnableProfiling,
		SyncPeriod:   r.syncPeriod(),
		OOMScoreAdj:  int(*d.OOMScoreAdj),
		Conntrack:    r.conntrack(),
		Logging:      r.logging(),
	}
}

func (r *resolver) api() kube.Options {
	client := r.document.ClientConnection
	if client.ContentType != protobufType && client.ContentType != jsonType {
		if client.ContentType != "" {
			r.warn("%s is %q, which sluice does not speak, so it uses %s", r.name("kube-api-content-type"),
				client.ContentType, protobufType)
		}
		client.ContentType = protobufType
	}
	r.require(!math.IsNaN(float64(client.QPS)) && !math.IsInf(float64(client.QPS), 0), "kube-api-qps",
		"%v is not a finite number", client.QPS)
	within(r, "kube-api-burst", client.Burst, 0, math.MaxInt32)
	return kube.Options{
		Kubeconfig:         client.Kubeconfig,
		Master:             r.flags.extra.master,
		ContentType:        client.ContentType,
		AcceptContentTypes: client.AcceptContentTypes,
		QPS:                client.QPS,
		Burst:              int(client.Burst),
		UserAgent:          version.Get().UserAgent(),
	}
}

// server returns where a server listens. An empty address or a port flag of 0
// turns it off.
func (r *resolver) server(flag, text string, flagPort, defaultPort uint16) netip.AddrPort {
	port := flagPort
	if r.file != "" {
		port = defaultPort
	}
	if text == "" || port == 0 {
		return netip.AddrPort{}
	}
	addr, ok := parseListenAddress(text, port)
	r.require(ok, flag, "%q is neither an IP address nor IP:port, such as 127.0.0.1:%d", text, defaultPort)
	if r.file == "" && !r.changed(flag) {
		return netip.AddrPortFrom(addr.Addr(), port)
	}
	return addr
}

func (r *resolver) syncPeriod() time.Duration {
	switch d := r.document; d.Mode {
	case modeIPVS:
		return d.IPVS.SyncPeriod.Duration
	case modeNFTables:
		return d.NFTables.SyncPeriod.Duration
	default:
		return d.IPTables.SyncPeriod.Duration
	}
}

func (r *resolver) checkSyncPeriod() {
	name := r.section("iptables-sync-period", "nftables.syncPeriod")
	if r.document.Mode == modeIPVS {
		name = "ipvs-sync-period"
	}
	within(r, name, r.syncPeriod(), time.Millisecond, 365*24*time.Hour)
}

func (r *resolver) conntrack() Conntrack {
	c := r.document.Conntrack
	count := func(flag string, value int32) int {
		within(r, flag, value, 0, math.MaxInt32)
		return int(value)
	}
	timeout := func(flag string, value time.Duration) time.Duration {
		if !r.require(value >= 0, flag, "%v is negative", value) || value == 0 {
			return 0
		}
		taken := min(max(value, time.Second), maxConntrackTimeout)
		if taken != value {
			r.warn("%s is %v, and conntrack takes %v to %v, so %v applies", r.name(flag), value, time.Second,
				maxConntrackTimeout, taken)
		}
		return taken
	}
	return Conntrack{
		MaxPerCore:     count("conntrack-max-per-core", *c.MaxPerCore),
		Min:            count("conntrack-min", *c.Min),
		TCPEstablished: timeout("conntrack-tcp-timeout-established", c.TCPEstablishedTimeout.Duration),
		TCPCloseWait:   timeout("conntrack-tcp-timeout-close-wait", c.TCPCloseWaitTimeout.Duration),
		UDP:            timeout("conntrack-udp-timeout", c.UDPTimeout.Duration),
		UDPStream:      timeout("conntrack-udp-timeout-stream", c.UDPStreamTimeout.Duration),
		TCPBeLiberal:   c.TCPBeLiberal,
	}
}

func (r *resolver) logging() logging.Options {
	settings := r.document.Logging
	format := logging.Format(settings.Format)
	oneOf(r, "logging.format", format, logging.Text, logging.JSON)
	return logging.Options{Verbosity: int(min(settings.Verbosity, math.MaxInt32)), Format: format}
}
