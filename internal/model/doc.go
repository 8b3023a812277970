// Package model holds what a node must serve, in plain values. Sources produce
// these values and the data planes consume them, so the package imports neither
// Kubernetes nor eBPF.
//
// A value is never changed once it has been passed on. The planes share it
// without copying.
package model
