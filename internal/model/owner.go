package model

import "unique"

// Owner names the pod and the node that an address belongs to. A nil Owner means that neither is known.
type Owner struct {
	pod string
	// The name is interned, since a cluster has far fewer nodes than endpoints.
	node unique.Handle[string]
}

// NewOwner takes a pod as "namespace/name", and a node. Either may be empty.
func NewOwner(pod, node string) *Owner {
	if pod == "" && node == "" {
		return nil
	}
	return &Owner{pod, unique.Make(node)}
}

// Names returns what NewOwner was given.
func (o *Owner) Names() (pod, node string) {
	if o == nil {
		return "", ""
	}
	return o.pod, o.node.Value()
}

// Equal reports whether both have the same names.
func (o *Owner) Equal(other *Owner) bool {
	return o == other || o != nil && other != nil && *o == *other
}
