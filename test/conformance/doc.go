// Package conformance runs Kubernetes' own networking specs against sluice, on three real kubelets.
// `make conformance` builds what it needs and runs it.
package conformance
