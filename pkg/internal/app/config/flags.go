package config

import (
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/pflag"
	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"

	"github.com/sluice-proxy/sluice/pkg/internal/cluster/translate"
)

// Flags is the command line of `sluice run`.
type Flags struct {
	Actions Actions

	all    *pflag.FlagSet
	groups []flagGroup
	own    Own
	// These flags of sluice's own are parsed or combined with others before they become part of a Config.
	lane           translate.LaneChoice
	algorithm      string
	dnsServices    []string
	resolvConf     string
	flowFilter     []string
	metricsAddress string
	// document receives the flags that have a field in kube-proxy's file, and
	// extra receives those that have none.
	document *kubeproxy.KubeProxyConfiguration
	extra    extraFlags
}

// Actions are kube-proxy's flags that do something else than serve.
type Actions struct {
	Cleanup, InitOnly bool
	WriteConfigTo     string
	// Version is "false" unless the version is asked for.
	Version string
}

// flagGroup is one section of the help text.
type flagGroup struct {
	title string
	flags *pflag.FlagSet
}

// AddFlags defines every flag of `sluice run` on set.
func AddFlags(set *pflag.FlagSet) *Flags {
	f := &Flags{all: set, document: &kubeproxy.KubeProxyConfiguration{}}
	applyDefaults(f.document)
	set.SetNormalizeFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		return pflag.NormalizedName(strings.ReplaceAll(name, "_", "-"))
	})
	f.group("Source and state", f.own.addStateFlags)
	f.group("Lanes and flows", f.addFlowFlags)
	f.group("DNS", f.addDNSFlags)
	f.group("Upgrade and shutdown", f.own.addUpgradeFlags)
	f.group("Monitoring", f.addMonitoringFlags)
	f.group(deprecatedTitle, addDeprecatedFlags)
	f.group("kube-proxy: configuration and API server", f.addConnectionFlags)
	f.group("kube-proxy: Services", f.addServiceFlags)
	f.group("kube-proxy: health, metrics and logs", f.addServerFlags)
	f.group("kube-proxy: node settings", f.addNodeFlags)
	f.group("kube-proxy: actions", f.Actions.addFlags)
	f.group(ignoredTitle, f.addIgnoredFlags)
	return f
}

// The titles of the groups whose flags only need to parse.
const (
	deprecatedTitle = "Deprecated: accepted, with no effect"
	ignoredTitle    = "kube-proxy: accepted, with no effect"
)

func (g flagGroup) isIgnored() bool { return g.title == deprecatedTitle || g.title == ignoredTitle }

func (f *Flags) group(title string, define func(*pflag.FlagSet)) {
	set := pflag.NewFlagSet(title, pflag.ContinueOnError)
	set.SortFlags = false
	define(set)
	f.all.AddFlagSet(set)
	f.groups = append(f.groups, flagGroup{title: title, flags: set})
}

// Paths returns the directories that the command line names.
func (f *Flags) Paths() Paths { return f.own.Paths }

// WriteHelp describes the flags, group by group.
func (f *Flags) WriteHelp(w io.Writer) error {
	const width = 120
	var help strings.Builder
	for _, group := range f.groups {
		fmt.Fprintf(&help, "\n%s\n", group.title)
		if !group.isIgnored() {
			help.WriteString(group.flags.FlagUsagesWrapped(width))
			continue
		}
		group.flags.VisitAll(func(flag *pflag.Flag) { fmt.Fprintf(&help, "      --%s\n", flag.Name) })
	}
	_, err := io.WriteString(w, help.String())
	return err
}

// Config reads the configuration file, if there is one, and checks every
// setting. Its error has one line for each wrong value.
func (f *Flags) Config() (*Config, error) {
	r, err := f.newResolver()
	if err != nil {
		return nil, err
	}
	config := &Config{Own: f.own, Document: r.document, Flags: map[string]string{}}
	f.all.VisitAll(func(flag *pflag.Flag) { config.Flags[flag.Name] = flag.Value.String() })
	config.Inherited = r.inherited()
	config.Settings = r.settings()
	r.checkOwn(&config.Own)
	r.moveMetrics(&config.Inherited)
	r.warnUnused()
	config.Warnings = r.warnings
	if len(r.faults) > 0 {
		return nil, errors.Join(r.faults...)
	}
	return config, nil
}
