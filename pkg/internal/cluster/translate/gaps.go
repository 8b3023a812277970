package translate

import (
	"errors"
	"fmt"
	"slices"

	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/object"
)

// CheckSlices says what to add when a port of the Service has no slice at all.
// In a cluster a controller writes slices; with manifests the user must.
func CheckSlices(name model.ServiceName, service *object.Service, from []*object.Slice) error {
	for _, clusterIP := range service.ClusterIPs {
		family := model.FamilyOf(clusterIP)
		for _, spec := range service.Ports {
			if err := checkPort(portKey(name, spec, family), from); err != nil {
				return err
			}
		}
	}
	return nil
}

func checkPort(key model.PortKey, from []*object.Slice) error {
	var someSlice *object.Slice
	for _, slice := range from {
		if slice.Family != key.Family {
			continue
		}
		someSlice = slice
		joins := func(port object.SlicePort) bool { return port.Name == key.Name && port.Protocol == key.Protocol }
		if len(slice.Endpoints) == 0 || slices.ContainsFunc(slice.Ports, joins) {
			return nil
		}
	}
	if someSlice == nil {
		return fmt.Errorf("no endpoints, and only a cluster acts on a selector: add an EndpointSlice with "+
			"addressType %s and the label %s: %s",
			key.Family, discoveryv1.LabelServiceName, key.Service.Name)
	}
	return fmt.Errorf("no endpoints for a port: add a port with name %q and protocol %s to EndpointSlice %s", key.Name,
		key.Protocol, someSlice.Name)
}

// CheckNode says what the settings need from the Node and it does not have.
func (v *View) CheckNode() error {
	switch {
	case v.settings.DetectLocal == ByNodeCIDR && len(v.Node.Pods.Ranges) == 0:
		return errors.New("no spec.podCIDRs, which --detect-local-mode=NodeCIDR needs: no traffic counts as a pod's " +
			"until they appear")
	case v.settings.NodePortAddresses.primary && len(v.Node.IPs) == 0:
		return errors.New("no InternalIP or ExternalIP in status.addresses, which --nodeport-addresses=primary needs")
	}
	return nil
}
