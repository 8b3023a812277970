// Package config turns the command line of `sluice run`, and kube-proxy's
// configuration file, into checked settings.
package config

import (
	"net/netip"
	"time"

	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/kube"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/translate"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/logging"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

// Config is all that the daemon was told. Every value has been checked.
type Config struct {
	Own
	Inherited
	// Settings decide how Kubernetes objects become the model. They come from both sluice's and kube-proxy's flags.
	Settings translate.Settings
	// Document is kube-proxy's configuration as it applies, with its defaults.
	Document *kubeproxy.KubeProxyConfiguration
	// Flags holds the value of every flag, given or not.
	Flags map[string]string
	// Warnings has one line for each setting that has no effect.
	Warnings []string
}

// Paths say where sluice keeps its state on the node.
type Paths struct {
	BPFFS, StateDir string
}

// Own holds the settings that only sluice has. Unlike kube-proxy's flags, they apply even when --config is given.
type Own struct {
	Paths
	// Manifests replaces the API server when it is set.
	Manifests   string
	ProbeSocket string
	// RemoveKubeProxyRules makes the daemon remove kube-proxy's rules once kube-proxy has stopped.
	RemoveKubeProxyRules bool

	Instance        string
	TakeoverTimeout time.Duration

	Handoff       bool
	HandoffAfter  time.Duration
	Bypass        bool
	DialTimeouts  []time.Duration
	RelayMaxDelay time.Duration
	UDPIdle       time.Duration
	MaxFlows      int
	ShutdownGrace time.Duration

	DNS contract.DNSConfig

	MetricsPerService bool
	// FlowLog is a path, "-" for standard output, or empty.
	FlowLog    string
	FlowFilter report.Filter
}

// Inherited holds the settings that come from kube-proxy's flags or its file.
type Inherited struct {
	// File is the configuration file, or empty.
	File string
	API  kube.Options

	// Healthz and Metrics are where the two servers listen. The zero value turns a server off.
	Healthz, Metrics netip.AddrPort
	// KubeProxyServers are the health and metrics addresses of a kube-proxy with the same configuration. The daemon
	// takes kube-proxy for running while either port is in use.
	KubeProxyServers []netip.AddrPort
	BindHardFail     bool
	Profiling        bool
	// SyncPeriod is half the time that a change may wait before health fails.
	SyncPeriod time.Duration

	OOMScoreAdj int
	Conntrack   Conntrack
	Logging     logging.Options
}

// Conntrack holds the node's conntrack settings. A zero leaves the kernel's value.
type Conntrack struct {
	MaxPerCore, Min              int
	TCPEstablished, TCPCloseWait time.Duration
	UDP, UDPStream               time.Duration
	TCPBeLiberal                 bool
}
