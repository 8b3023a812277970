package model

import "unique"

// Owner says by name whose an address is. A nil Owner is one of which nothing is known.
type Owner struct {
	pod string
	// A cluster has far fewer nodes than endpoints.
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
