// Package kubelet installs, upgrades and removes sluice on real kubelets and containerd, with the image, chart,
// manifest, scripts and kubectl plugin that users get. `make test-kubelet` runs it.
package kubelet
