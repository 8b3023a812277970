package plugin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/spf13/cobra"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/sluice-proxy/sluice/pkg/internal/app/command"
)

// check is one run of `kubectl sluice check`.
type check struct {
	*options
	cluster
	image    string
	maxNodes int
	progress io.Writer
	// template is the pod of sluice's DaemonSet, or empty with --image.
	template corev1.PodSpec
}

func (o *options) checkCommand() *cobra.Command {
	c := &check{options: o}
	tool := &cobra.Command{
		Use: "check", Short: "Test each kind of frontend, DNS and large packets from probe pods, under any proxy",
		Args: cobra.NoArgs,
		Long: "Start probe pods in a namespace of their own, test each kind of frontend, DNS and large packets between " +
			"nodes, and delete the namespace. It works under kube-proxy too.",
	}
	tool.Flags().StringVar(&c.image, "image", "", "sluice's `image`, for the probe pods; by default that of its DaemonSet")
	tool.Flags().IntVar(&c.maxNodes, "max-nodes", 10, "the most nodes to test, spread evenly over those that are ready")
	output := command.AddOutput(tool)
	tool.RunE = func(*cobra.Command, []string) (err error) {
		if c.maxNodes < 1 {
			return errors.New("--max-nodes must be at least 1")
		}
		if c.cluster, err = o.connect(); err != nil {
			return err
		}
		c.progress = tool.ErrOrStderr()
		matrix, err := c.run(tool.Context())
		if matrix == nil {
			return err
		}
		return cmp.Or(err, output.Show(matrix))
	}
	return tool
}

func (c *check) run(ctx context.Context) (matrix *Matrix, err error) {
	nodes, err := c.pickNodes(ctx)
	if err == nil {
		err = c.findImage(ctx)
	}
	if err != nil {
		return nil, err
	}
	stage, err := c.openStage(ctx)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, stage.remove(ctx)) }()
	fmt.Fprintf(c.progress, "Starting probe pods on %d nodes, in the namespace %s\n", len(nodes), stage.namespace)
	if err := stage.populate(ctx, nodes); err != nil {
		return nil, err
	}
	matrix = stage.probe(ctx)
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	return matrix, nil
}

func (c *check) pickNodes(ctx context.Context) ([]corev1.Node, error) {
	nodes, err := c.chosenNodes(ctx, c)
	nodes = slices.DeleteFunc(nodes, func(node corev1.Node) bool {
		isReady := slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
			return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
		})
		if !isReady {
			fmt.Fprintf(c.progress, "Leaving out %s, which is not ready\n", node.Name)
		}
		return !isReady
	})
	if err != nil || len(nodes) == 0 {
		return nil, cmp.Or(err, errors.New("no node is ready"))
	}
	picked := make([]corev1.Node, min(len(nodes), c.maxNodes))
	for i := range picked {
		picked[i] = nodes[i*len(nodes)/len(picked)]
	}
	return picked, nil
}

func (c *check) findImage(ctx context.Context) error {
	if c.image != "" {
		return nil
	}
	var daemonSet appsv1.DaemonSet
	if err := c.get(ctx, "/apis/apps/v1/namespaces/"+c.namespace+"/daemonsets/sluice", nil, &daemonSet); err != nil {
		return fmt.Errorf("find sluice's image (install the chart, which moves no traffic, or give --image): %w", err)
	}
	c.template = daemonSet.Spec.Template.Spec
	for i := range c.template.Containers {
		if container := &c.template.Containers[i]; container.Name == containerName {
			c.image = container.Image
		}
	}
	return nil
}
