# The chart, what is generated from it, and clusters to try it on.

.PHONY: manifest kind-up

manifest: ## Generate deploy/sluice.yaml from the chart
	deploy/manifest.sh >deploy/sluice.yaml.new || { rm deploy/sluice.yaml.new; exit 1; }
	mv deploy/sluice.yaml.new deploy/sluice.yaml

kind-up: image ## Start a kind cluster with sluice and the sample workload (needs Docker and kind)
	kind get clusters | grep -qx sluice || kind create cluster --name sluice
	kind export kubeconfig --name sluice
	kind load image-archive --name sluice $(DIST)/sluice-image.tar
	docker exec sluice-control-plane sh -c 'mountpoint -q /sys/fs/bpf || mount -t bpf bpf /sys/fs/bpf'
	deploy/vagrant/install.sh --all
