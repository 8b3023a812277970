package datapath

import (
	"slices"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

// An address gets some of its flags from Services, and some from the node's network.
const (
	serviceFlags = bpf.CAddressFlagADDRESS_FRONTEND | bpf.CAddressFlagADDRESS_CLUSTER_IP | bpf.CAddressFlagADDRESS_FOREIGN
	hostFlags    = bpf.CAddressFlagADDRESS_LOCAL | bpf.CAddressFlagADDRESS_NODE_PORTS | bpf.CAddressFlagADDRESS_CACHE
)

// addressUse counts the frontends on one address, and lists the Services of other proxies that have it as a cluster IP.
type addressUse struct {
	frontends, clusterIPs int32
	foreign               []model.ServiceName
}

func (u addressUse) flags() bpf.CAddressFlag {
	return flagIf(u.frontends > 0, bpf.CAddressFlagADDRESS_FRONTEND) |
		flagIf(u.clusterIPs > 0, bpf.CAddressFlagADDRESS_CLUSTER_IP) |
		flagIf(len(u.foreign) > 0, bpf.CAddressFlagADDRESS_FOREIGN)
}

func (w *Writer) countUse(address bpf.CAddress, kind model.FrontendKind, change int32) {
	if kind == model.NodePort {
		return
	}
	use := w.uses[address]
	use.frontends += change
	if kind == model.ClusterIP {
		use.clusterIPs += change
	}
	w.uses[address] = use
}

func (w *Writer) setForeign(address bpf.CAddress, service model.ServiceName, foreign bool) error {
	use := w.uses[address]
	use.foreign = slices.DeleteFunc(use.foreign, func(name model.ServiceName) bool { return name == service })
	if foreign {
		use.foreign = append(use.foreign, service)
	}
	w.uses[address] = use
	return w.refreshAddress(address)
}

func (w *Writer) refreshAddress(address bpf.CAddress) error {
	flags := w.uses[address].flags()
	if flags == 0 {
		delete(w.uses, address)
	}
	// Keep an earlier daemon's flags until this one can compute them: those from Services until Prune, and those from
	// the node's network until SetHost.
	unknown := flagIf(!w.pruned, serviceFlags) | flagIf(w.host == nil, hostFlags)
	flags |= w.nodeFlags[address] | bpf.CAddressFlag(w.addresses.entries[address])&unknown
	if (flags^bpf.CAddressFlag(w.addresses.entries[address]))&bpf.CAddressFlagADDRESS_CACHE != 0 {
		w.touchAll()
	}
	if flags == 0 {
		return w.addresses.remove(address)
	}
	return w.addresses.set(address, uint32(flags))
}

func (w *Writer) refreshAddresses() error {
	for address := range w.addresses.entries {
		if err := w.refreshAddress(address); err != nil {
			return err
		}
	}
	return nil
}
