package model

// Plane is anything that serves the model: the kernel's maps, the relay, the
// health-check listeners. One goroutine makes all the calls.
type Plane interface {
	// SetNode replaces the node-wide decisions. It is called before the first
	// Apply and whenever they change.
	SetNode(node *Node) error
	// Apply replaces each of the given Services and leaves the others alone. It
	// reports the ones that it could not serve; they are offered again later.
	Apply(services []*Service) []Failure
	// Prune is called once, when the first complete state has been applied. Only
	// then may the plane drop what an earlier daemon left behind.
	Prune() error
}

// Failure names a Service that a plane could not apply.
type Failure struct {
	Service ServiceName
	Err     error
}
