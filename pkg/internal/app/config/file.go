package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"

	yamlnode "go.yaml.in/yaml/v3"
	kubeproxy "k8s.io/kube-proxy/config/v1alpha1"
	strictjson "sigs.k8s.io/json"
	"sigs.k8s.io/yaml"

	"github.com/sluice-proxy/sluice/pkg/internal/cluster/yamltree"
)

const (
	kind = "KubeProxyConfiguration"
	// maxFileSize is all that a ConfigMap can hold. Real files have about 2 KiB.
	maxFileSize = 1 << 20
)

// readFile reads a KubeProxyConfiguration and applies its defaults.
func readFile(path string) (document *kubeproxy.KubeProxyConfiguration, warnings []string, err error) {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil, fmt.Errorf("--config: %w (if the chart installed this pod, set kubeProxyConfig.name and "+
			"kubeProxyConfig.key to where the cluster keeps kube-proxy's settings, or set apiServer to do without "+
			"them)", err)
	}
	if err != nil {
		return nil, nil, fmt.Errorf("--config: %w", err)
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if err != nil {
		return nil, nil, fmt.Errorf("--config: %w", err)
	}
	if len(data) > maxFileSize {
		return nil, nil, fmt.Errorf("%s: the file is larger than the limit of 1 MiB", path)
	}
	if document, warnings, err = parse(data); err != nil {
		return nil, nil, fmt.Errorf("%s: %w", path, err)
	}
	for i, warning := range warnings {
		warnings[i] = path + ": " + warning
	}
	return document, warnings, nil
}

func parse(data []byte) (*kubeproxy.KubeProxyConfiguration, []string, error) {
	root, err := findDocument(data)
	if err != nil {
		return nil, nil, err
	}
	tree := yamltree.Tree{Root: root}
	if tree.Expansion() > yamltree.MaxExpansion {
		return nil, nil, yamltree.ErrExpansion
	}
	document, unknown, err := decode(root)
	if err != nil {
		return nil, nil, locate(tree, err)
	}
	if want := kubeproxy.SchemeGroupVersion.String(); document.APIVersion != want {
		return nil, nil, fmt.Errorf("apiVersion is %q, and must be %s", document.APIVersion, want)
	}
	warnings := repeatedFields(root, "")
	for _, field := range unknown {
		warnings = append(warnings, field.Error()+" has no effect")
	}
	applyDefaults(document)
	return document, warnings, nil
}

// findDocument returns the one KubeProxyConfiguration in data. A file for
// kubeadm has other documents beside it.
func findDocument(data []byte) (*yamlnode.Node, error) {
	var found *yamlnode.Node
	for decoder := yamlnode.NewDecoder(bytes.NewReader(data)); ; {
		var document yamlnode.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, errors.New(strings.TrimPrefix(err.Error(), "yaml: "))
		}
		root := document.Content[0]
		if !slices.ContainsFunc(yamltree.Fields(root),
			func(f yamltree.Field) bool { return f.Key.Value == "kind" && f.Value.Value == kind }) {
			continue
		}
		if found != nil {
			return nil, fmt.Errorf("line %d: a second %s; keep one", root.Line, kind)
		}
		found = root
	}
	if found == nil {
		return nil, fmt.Errorf("no document has 'kind: %s' at its top level", kind)
	}
	return found, nil
}

// decode reads root by the rules of Kubernetes, under which field names are case
// sensitive and 'yes' is a boolean. It also returns the fields that it does not know.
func decode(root *yamlnode.Node) (document *kubeproxy.KubeProxyConfiguration, unknown []error, err error) {
	text, err := yamlnode.Marshal(root)
	if err != nil {
		return nil, nil, err
	}
	if text, err = yaml.YAMLToJSON(text); err != nil {
		return nil, nil, err
	}
	document = &kubeproxy.KubeProxyConfiguration{}
	unknown, err = strictjson.UnmarshalStrict(text, document, strictjson.DisallowUnknownFields)
	return document, unknown, err
}

// WriteFile saves the kube-proxy settings in the form that --config reads.
func (c *Config) WriteFile(path string) error {
	text, err := yaml.Marshal(c.Document)
	if err != nil {
		return fmt.Errorf("encode the configuration: %w", err)
	}
	return os.WriteFile(path, text, 0o644)
}
