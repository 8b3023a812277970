package compat

import (
	"encoding/json"
	"net/netip"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/test/lab"
)

// fixedPorts differ in each part of a key. Each is the one port of its Service, in both families.
var fixedPorts = []model.PortKey{
	{Service: model.ServiceName{Namespace: "default", Name: "web"}, Name: "http", Protocol: model.TCP},
	{Service: model.ServiceName{Namespace: "default", Name: "unnamed"}, Protocol: model.TCP},
	{Service: model.ServiceName{Namespace: "kube-system", Name: "kube-dns"}, Name: "dns", Protocol: model.UDP},
	{Service: model.ServiceName{Namespace: "telecom", Name: "signalling"}, Name: "diameter", Protocol: model.SCTP},
	{
		Service: model.ServiceName{Namespace: strings.Repeat("n", 63), Name: strings.Repeat("s", 63)},
		Name:    strings.Repeat("p", 63), Protocol: model.TCP,
	},
}

// Flows and affinity pins refer to their port by its id, so a changed id would orphan them in an upgrade.
func TestPortIDs(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{})
	for _, key := range fixedPorts {
		service := l.Service(key.Service.Name, l.Outside.Endpoint(8080))
		service.Namespace = key.Service.Namespace
		protocol := corev1.Protocol(key.Protocol.String())
		service.Spec.Ports = []corev1.ServicePort{{Name: key.Name, Protocol: protocol, Port: 80}}
		l.Apply(t, service)
	}
	released.start(t, l.Node1)

	var then, now facts
	for _, key := range fixedPorts {
		response, err := getFromSocket(controlSocket(l.Node1), "/v1/endpoints?service="+key.Service.String())
		lab.Must(t, err)
		var endpoints []struct {
			Port    string
			Address netip.AddrPort
		}
		lab.Must(t, json.Unmarshal([]byte(response.Body), &endpoints))
		for _, endpoint := range endpoints {
			key.Family = model.FamilyOf(endpoint.Address.Addr())
			then.add("%s %s %s %s", key, key.Protocol, key.Family, endpoint.Port)
			now.add("%s %s %s %d", key, key.Protocol, key.Family, key.ID())
		}
	}
	expectOfRelease(t, "port-ids.txt", then.sorted())
	expectOfToday(t, "port-ids.txt", now)
}
