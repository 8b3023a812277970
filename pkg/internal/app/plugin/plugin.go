// Package plugin is `kubectl sluice`. It runs the tools inside sluice's pods, through the API server and with the
// caller's own credentials, and merges what they print.
package plugin

import (
	"slices"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/sluice-proxy/sluice/pkg/internal/ops/version"
)

// options holds the flags that every command has.
type options struct {
	files     *clientcmd.ClientConfigLoadingRules
	overrides clientcmd.ConfigOverrides
	namespace string
	nodes     []string
	selector  string
	timeout   time.Duration
	// connect is replaced in tests.
	connect func() (cluster, error)
}

// Command returns the plugin's root command.
func Command() *cobra.Command {
	o := &options{files: clientcmd.NewDefaultClientConfigLoadingRules()}
	o.connect = func() (cluster, error) {
		return newAPI(clientcmd.NewNonInteractiveDeferredLoadingClientConfig(o.files, &o.overrides))
	}
	return o.root()
}

func (o *options) root() *cobra.Command {
	root := &cobra.Command{
		Use: "kubectl-sluice", Short: "Run sluice's tools on every node of a cluster", Version: version.Get().Version,
		Annotations: map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl sluice"},
	}
	flags := root.PersistentFlags()
	flags.StringVar(&o.files.ExplicitPath, "kubeconfig", "", "`path` of the kubeconfig")
	flags.StringVar(&o.overrides.CurrentContext, "context", "", "`name` of the kubeconfig's context to use")
	flags.StringVar(&o.overrides.AuthInfo.Impersonate, "as", "", "`user` to act as")
	flags.StringVarP(&o.namespace, "namespace", "n", "kube-system", "`namespace` in which sluice is installed")
	flags.StringSliceVar(&o.nodes, "node", nil, "only the nodes with these `names`")
	flags.StringVarP(&o.selector, "selector", "l", "", "only the nodes with these `labels`")
	flags.DurationVar(&o.timeout, "timeout", 30*time.Second, "how long a node may take to answer")
	root.AddCommand(o.statusCommand(), o.doctorCommand(), o.servicesCommand(), o.flowsCommand(), o.explainCommand(),
		o.topCommand(), o.checkCommand())
	return root
}

// forwarder remembers the flags that were given to a tool, to pass them on to the nodes as they were written.
type forwarder struct {
	name  string
	given []string
}

// forward records the flags that the command has so far, except the named ones. Flags that are defined later, such as
// --output, stay with the plugin.
func forward(tool *cobra.Command, except ...string) *forwarder {
	f := &forwarder{name: tool.Name()}
	tool.Flags().VisitAll(func(flag *pflag.Flag) {
		if !slices.Contains(except, flag.Name) {
			flag.Value = recorded{flag.Value, func(text string) { f.given = append(f.given, "--"+flag.Name+"="+text) }}
		}
	})
	return f
}

type recorded struct {
	pflag.Value
	record func(string)
}

func (r recorded) Set(text string) error {
	r.record(text)
	return r.Value.Set(text)
}

// commandLine is what to run in a pod. No shell reads it.
func (f *forwarder) commandLine(args []string, flags ...string) []string {
	return slices.Concat([]string{"sluice", f.name, "--output=json"}, f.given, flags, []string{"--"}, args)
}
